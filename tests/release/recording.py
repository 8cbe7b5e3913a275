"""Records what a resumed run does, through the public API alone, so that releases can be compared."""

import hashlib
import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import elastic_fsdp
from elastic_fsdp import ElasticTrainer, load_full

FIXTURES = Path(__file__).parents[1] / "fixtures" / "420819b"


@dataclass(frozen=True)
class Recording:
    samples: list
    """For each step, the contents of its micro-batches."""
    metrics: list
    """For each step, its loss, grad_norm and lr."""
    tensors: dict
    """The weights, the optimizer's state and the extras' state after the last step."""


def record(recipe, config, resume):
    """Call `resume(recipe, config)`, which returns the metrics and the tensors, and add what only workers see."""
    package = elastic_fsdp.__file__
    with TemporaryDirectory() as scratch:

        def loss(model, batch):
            assert elastic_fsdp.__file__ == package, "a worker has imported another copy of the package"
            if torch.is_grad_enabled():
                with open(f"{scratch}/{dist.get_rank()}.jsonl", "a") as file:
                    print(json.dumps(batch, default=torch.Tensor.tolist), file=file)
            return recipe.loss(model, batch)

        def extras(model):
            own = recipe.extras(model)
            return {**own, "recorder": _ExtrasRecorder(own, f"{scratch}/extras.pt")}

        metrics, tensors = resume(replace(recipe, loss=loss, extras=recipe.extras and extras), config)
        if recipe.extras:
            tensors |= torch.load(f"{scratch}/extras.pt")
        ranks = [Path(f"{scratch}/{rank}.jsonl").read_text().splitlines() for rank in range(config.workers)]

    # Micro-batches are dealt to the ranks in turn, and a step's last round is filled up with repeats.
    dealt = [json.loads(line) for lines in zip(*ranks, strict=True) for line in lines]
    count = math.ceil(config.global_batch / config.micro_batch)
    stride = math.ceil(count / config.workers) * config.workers
    samples = [dealt[first : first + count] for first in range(0, len(dealt), stride)]
    return Recording(samples, [{name: step[name] for name in ("loss", "grad_norm", "lr")} for step in metrics], tensors)


class _ExtrasRecorder:
    def __init__(self, extras, path):
        self.extras = extras
        self.path = path

    def after_step(self, step):
        tensors = tensors_of({"extras": {name: extra.state_dict() for name, extra in self.extras.items()}})
        if dist.get_rank() == 0:
            torch.save(tensors, self.path)


def resume_on_ray(recipe, config):
    events = []
    result = ElasticTrainer(recipe, config, on_event=events.append).fit()
    return [event.data["metrics"] for event in events if event.kind == "step"], stored_tensors(result.checkpoint)


def stored_tensors(run):
    return model_and_optimizer(load_full(run))


def model_and_optimizer(state):
    """The tensors of a state that is laid out like the result of `load_full`."""
    optimizers = {number: {"state": each["state"]} for number, each in enumerate(state["optimizer"])}
    return tensors_of({"model": state["model"], "optimizer": optimizers})


def tensors_of(value, *path):
    """The tensors and whole numbers in nested dicts, as whole tensors under dotted names."""
    if isinstance(value, Mapping):
        return {name: t for key, item in value.items() for name, t in tensors_of(item, *path, str(key)).items()}
    if not isinstance(value, torch.Tensor | int):
        return {}
    whole = value.full_tensor() if isinstance(value, DTensor) else torch.as_tensor(value)
    return {".".join(path): whole.detach().clone()}


def digest(tensors):
    """A hash of the tensors' names, types, shapes and bits."""
    found = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        found.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode() + tensor.detach().numpy().tobytes())
    return found.hexdigest()


def conditions(*libraries):
    """What the bits of a training depend on, besides the package. Call it in a process with one thread.

    Equal versions and instruction sets are not enough, because MKL also picks its kernels by the processor's vendor.
    So two computations in plain torch are part of it.
    """
    torch.manual_seed(0)
    masks = {str(size): F.dropout(torch.ones(size), 0.25) != 0 for size in (28, 288, 4096)}
    return {
        **{name: version(name) for name in ("torch", *libraries)},
        "capability": torch.backends.cpu.get_cpu_capability(),
        "dropout": digest(masks),
        "arithmetic": digest(_canary()),
    }


def _canary():
    """Forward and backward passes through the kernels that the stored runs use, at their sizes."""
    results = {}
    for rows, inputs, outputs in itertools.product((2, 4, 12, 36), (2, 4, 7, 8, 16, 32), (1, 2, 7, 8, 24, 32, 256)):
        x, weight, bias = (
            (torch.randint(-(2**20), 2**20, shape) / 2**20).requires_grad_()
            for shape in ((rows, inputs), (outputs, inputs), (outputs,))
        )
        heads = x.view(1, 2, rows, -1) if inputs % 2 == 0 else x.view(1, 1, rows, -1)
        attended = F.scaled_dot_product_attention(heads, heads.cos(), heads.sin(), is_causal=True).reshape(x.shape)
        y = F.linear(F.layer_norm(attended, (inputs,)) + F.batch_norm(x, None, None, training=True), weight, bias)
        y = F.gelu(y) + F.silu(y) + y.tanh() + (y.square() + 1).rsqrt() + (y.square() + 1).sqrt()
        (y.log_softmax(1) + y).mean().backward()
        results[f"{rows} {inputs} {outputs}"] = torch.cat([t.flatten() for t in (y, x.grad, weight.grad, bias.grad)])
    return results
