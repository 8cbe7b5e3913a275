"""A Llama's step in this product, and in a careful hand-written FSDP2 loop. Both use bf16 and recompute each block."""

import functools
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from elastic_fsdp.config import Config
from elastic_fsdp.recipes import hf_loss, hf_model, language
from tests.support.stepper import Stepper

ROUNDS = 2  # Micro-batches in a step, for each rank.


@dataclass(frozen=True)
class Llama:
    """The defaults are Llama 3 8B's."""

    layers: int = 32
    width: int = 4096
    vocabulary: int = 128256
    tokens: int = 8192
    sequences: int = 2  # In a micro-batch.

    @property
    def source(self):
        config = transformers.LlamaConfig(
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=self.width * 7 // 2,
            num_attention_heads=self.width // 128,
            num_key_value_heads=self.width // 512,
            vocab_size=self.vocabulary,
            max_position_embeddings=self.tokens,
        )
        return hf_model.Blueprint(config)

    def build(self):
        return self.source.build()

    def data(self, count):
        return torch.randint(self.vocabulary, (count, self.tokens + 1), generator=torch.Generator().manual_seed(0))


def engine_for(llama, device, shard_size=None):
    world = dist.get_world_size()
    recipe = language.language_recipe(
        model=llama.build,
        loss=hf_loss.loss,
        flops=llama.source.flops(),
        data=lambda: llama.data(1024),
        eval_data=None,
        isolate=False,
        lr=1e-4,
        weight_decay=0.1,
        schedule=language.Schedule(10, None),
    )
    config = Config(
        run="unused",
        steps=10**6,
        workers=world,
        global_batch=world * llama.sequences * ROUNDS,
        micro_batch=llama.sequences,
        max_grad_norm=1.0,
        precision="bf16",
        activation_checkpointing=True,
        shard_size=shard_size,
        loaders=0,
    )
    engine = Stepper(recipe, config, device, notify=lambda _: None)
    engine.initialize()
    return engine


def ours(llama, device, shard_size=None):
    return functools.partial(engine_for(llama, device, shard_size).train_step, lambda: (), lambda: None)


def by_hand(llama, device, shard_size=None):
    torch.cuda.set_device(device)
    world, model = dist.get_world_size(), llama.build()
    model.activation_checkpointing_enable()
    model.disable_input_require_grads()
    shape = (world // shard_size, shard_size) if shard_size else (world,)
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for unit in [model.model.embed_tokens, *model.model.layers]:
        shard(unit)
    shard(model.lm_head, reshard_after_forward=False)
    shard(model)
    model.to_empty(device=device)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.to_local().normal_(float(parameter.ndim == 1), 0.02)
        for buffer in model.buffers():
            buffer.uniform_()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    tokens = llama.data(llama.sequences).pin_memory()
    rows = 2**26 // llama.vocabulary

    def part(logits, targets):
        return F.cross_entropy(logits.float(), targets, reduction="sum")

    def loss_of(batch):
        logits = model(input_ids=batch[:, :-1], use_cache=False).logits.flatten(0, 1)
        pieces = zip(logits.split(rows), batch[:, 1:].flatten().split(rows), strict=True)
        return sum(checkpoint(part, *piece, use_reentrant=False) for piece in pieces) / (len(logits) * ROUNDS)

    @mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)  # It waits for the GPU.
    def train():
        total = torch.zeros((), device=device)
        for number in range(ROUNDS):
            model.set_requires_all_reduce(number == ROUNDS - 1)
            loss = loss_of(tokens.to(device, non_blocking=True))
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        return total.item()

    return train
