"""Recipes that train as in a plain loop must pass, however their rounding falls."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from elastic_fsdp.check import check
from elastic_fsdp.data import Mixture, Stream
from elastic_fsdp.flags import parse
from tests.support.engines import Net, recipe, samples
from tests.support.recipes import SENTENCES, save_tiny_llama

EXAMPLES = Path(__file__).parents[2] / "examples"


class Normed(nn.Module):
    """BatchNorm cancels the bias before it, whose gradient is then rounding noise, which Adam magnifies."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(7, 7), nn.BatchNorm1d(7), nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.norm(self.linear(x)).relu())


class Average:
    def __init__(self, model):
        self.model = model
        self.weights = {name: p.detach().clone() for name, p in model.named_parameters()}

    def after_step(self, step):
        torch.distributed.barrier()
        for name, p in self.model.named_parameters():
            self.weights[name].lerp_(p.detach(), 0.1)

    def state_dict(self):
        return self.weights

    def load_state_dict(self, state):
        self.weights = state


def float_mse(model, batch):
    return F.mse_loss(model(batch["x"]).float(), batch["y"])


def on_meta():
    with torch.device("meta"):
        return Net()


def test_batch_norm_is_reported_and_adam_raises_no_alarm(quick_check):
    normed = recipe(
        model=lambda: Net(Normed),
        eval_data=lambda: samples(11),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4),
        extras=lambda model: {"average": Average(model)},
    )
    report = quick_check(normed, global_batch=19, micro_batch=4, max_grad_norm=0.1, shard_size=1, workers=2)
    assert report.ok, report
    (finding,) = report.findings
    assert finding.startswith("Expected: after step 1, the buffer blocks.0.norm.running_mean")
    assert any("only up to rounding" in notice for notice in report.notices)


def test_bf16_on_the_meta_device_with_a_skipped_step(quick_check):
    def loss(model, batch):
        return float_mse(model, batch) * (torch.nan if 12 in batch["id"] else 1)

    report = quick_check(recipe(model=on_meta, loss=loss), precision="bf16", shuffle=False)
    assert report.ok and not report.findings, report
    assert any("not finite in step 2" in notice for notice in report.notices)


def test_what_is_too_large_is_cut_down_and_named(quick_check):
    def deep():
        model = on_meta()
        model.blocks.extend(nn.Linear(2**20, 2**20, device="meta") for _ in range(10))
        return model

    large = recipe(model=deep, eval_data=lambda: samples(500))
    report = quick_check(
        large, steps=1, global_batch=10**6 + 1, device="cuda" if not torch.cuda.is_available() else "cpu"
    )
    assert report.ok, report
    for words in ("kept only its first 2", "A step had 9 samples, not 1000001", "the first 22 of its 500 samples"):
        assert words in str(report)
    assert torch.cuda.is_available() or "It ran on the CPU" in str(report)


def test_a_model_of_which_nothing_fits_does_not_pass(quick_check):
    report = quick_check(recipe(model=lambda: nn.Linear(2**20, 2**20, device="meta")))
    assert not report.ok
    assert "Nothing was compared" in report.findings[0] and report.left_out


def sharding_itself():
    model, policy = on_meta(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in [*model.blocks, model]:
        fully_shard(module, mp_policy=policy)
    return model


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return float_mse(model, batch)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"model": sharding_itself, "loss": float_mse}, {}),
        ({"loss": under_autocast}, {"activation_checkpointing": True}),
        ({"model": lambda: Net(Normed)}, {"compile": True, "global_batch": 20, "micro_batch": 4}),
        ({}, {"shard_size": 8, "workers": (8, 64), "cpu_offload": True}),
    ],
    ids=["fully_shard", "autocast", "compile", "hybrid"],
)
def test_settings(quick_check, fields, settings):
    report = quick_check(recipe(**fields), **settings)
    assert report.ok and "in a plain loop" in report.compared, report


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        "--dropout 0.1 --max-grad-norm 1",
        "--precision bf16 --activation-checkpointing",
        f"--recipe {EXAMPLES}/classifier.py:classifier",
        "--model llama --data corpus.txt --seq-len 8",
        f"--recipe {EXAMPLES}/lora.py:lora --model llama --data corpus.txt --seq-len 8 --precision bf16",
        f"--recipe {EXAMPLES}/gan.py:train",
        f"--recipe {EXAMPLES}/distill.py:train",
        f"--recipe {EXAMPLES}/clip.py:train",
        f"--recipe {EXAMPLES}/lightning_module.py:spirals",
    ],
    ids=["gpt", "gpt-bf16", "classifier", "huggingface", "lora", "gan", "distill", "clip", "lightning"],
)
def test_the_built_in_recipes_and_the_examples(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    save_tiny_llama("llama")
    Path("corpus.txt").write_text("\n".join(SENTENCES * 4))
    report = check(*parse([*flags.split(), "--run", "unused", "--steps", "100", "--device", "cpu"]))
    print(report)
    assert "does not restore" not in str(report)
    assert report.ok and not report.findings and "in a plain loop" in report.compared, report


@pytest.mark.parametrize("kind", ["mixture", "stream"])
def test_a_mixture_and_a_stream_with_named_evaluation_sets(quick_check, kind):
    class Noisy(list):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return sample | {"x": sample["x"] + torch.randn(5)}

    def data():
        if kind == "stream":
            return Stream(lambda lane, lanes: samples(30)[lane::lanes], shuffle=4)
        return Mixture({"few": Noisy(samples(3)), "many": Noisy(samples())}, {"few": 1, "many": 2})

    report = quick_check(recipe(data=data, eval_data=lambda: {"short": samples(3), "long": samples(70)}))
    assert report.ok and not report.findings and "in a plain loop" in report.compared, report


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.long)])
def test_a_loss_over_the_whole_batch_with_a_plateau_among_the_schedulers(quick_check, precision):
    def loss(model, whole):
        outputs, targets = whole
        return F.cross_entropy(F.dropout(outputs, 0.1, model.training) @ targets.T, torch.arange(len(outputs)))

    def schedulers(optimizer):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        plateau.monitor = "train/loss"
        return [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), plateau]

    contrastive = recipe(
        model=lambda: Net(Normed),
        embed=lambda model, batch: (model(batch["x"]).float(), batch["y"]),
        loss=loss,
        scheduler=schedulers,
        eval_data=lambda: samples(31),
    )
    report = quick_check(contrastive, global_batch=19, micro_batch=4, precision=precision)
    assert report.ok and "in a plain loop" in report.compared and "tried" not in str(report), str(report)


@pytest.mark.long
def test_a_recipes_own_evaluation_with_torchmetrics(quick_check):
    def evaluate(model, data, job):
        from torchmetrics import MeanAbsoluteError

        job.evaluate(data, lambda batch: float_mse(model, batch))
        return {"error": job.collect(data, lambda batch: (model(batch["x"]), batch["y"]), into=MeanAbsoluteError())}

    own = recipe(eval_data=lambda: {"short": samples(3), "long": samples(70)}, evaluate=evaluate)
    report = quick_check(own, weight_average=0.5)
    assert report.ok and not report.findings and "in a plain loop" in report.compared, str(report)


def test_the_programs_default_dtype_applies(quick_check):
    def loss(model, x):
        assert x.dtype == model.head.weight.dtype == torch.float64
        return model(x).square().mean()

    torch.set_default_dtype(torch.float64)
    try:
        report = quick_check(recipe(data=lambda: torch.randn(20, 5), loss=loss), steps=2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert report.ok and not report.findings and not report.notices, report
