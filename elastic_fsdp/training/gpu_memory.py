"""What a rank's state takes of its GPU: said before training, and again when memory runs out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from elastic_fsdp.config import Config
from elastic_fsdp.distributed.mesh import data_parallel_size
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.text import count, size
from elastic_fsdp.training.average import average_dtype
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.optim.container import Optimizers

_SNAPSHOT_SHARDS = 4
_BLOCKS_AT_ONCE = 2  # One runs while the next is gathered.


@dataclass(frozen=True)
class Footprint:
    """Bytes of the whole model, of which a rank holds a shard, and then bytes of each rank."""

    weights: int  # With their average, if one is kept.
    gradients: int
    optimizer: int
    certain_optimizer: int  # Without the state that trial steps can only suggest.
    gathered: int
    shards: int | None  # Their number, where it does not follow the number of workers.

    @classmethod
    def of(cls, sharded: ShardedModel, optimizers: Optimizers, config: Config) -> "Footprint":
        parameters = sharded.parameters.values()
        itemsize = 2 if config.precision == "bf16" else None
        units = {
            unit: _nbytes((getattr(*place) for place in places.values()), itemsize)
            for unit, places in sharded.units.items()
        }
        outermost = sum(units.pop(unit) for unit in sharded.outermost)
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        average = sum(parameter.numel() * average_dtype(parameter).itemsize for parameter in trained)
        return cls(
            weights=_nbytes(parameters) + (average if config.weight_average else 0),
            gradients=_nbytes(trained),
            optimizer=optimizers.state_bytes(certain=False),
            certain_optimizer=optimizers.state_bytes(certain=True),
            gathered=outermost + sum(sorted(units.values())[-_BLOCKS_AT_ONCE:]),
            shards=sharded.mesh.size(-1) if sharded.mesh.ndim > 1 else config.shard_size,
        )

    def state(self, workers: int) -> float:
        return (self.weights + self.gradients + self.optimizer) / (self.shards or workers)


def check_fit(footprint: Footprint, config: Config, device: torch.device, notify: Callable[[str], None]) -> None:
    """Say what a worker needs at the smallest size, and refuse that size if the state alone cannot fit."""
    workers = min(config.world_sizes[0], data_parallel_size())
    capacity = torch.cuda.mem_get_info(device)[1]
    certain = footprint.weights + footprint.gradients + footprint.certain_optimizer
    if not config.cpu_offload and certain / (footprint.shards or workers) > capacity:
        setting = "shard_size" if footprint.shards else "the minimum of workers"
        raise ConfigError(
            f"on {count(workers, 'worker')}, each would hold {size(footprint.state(workers))} of weights, gradients "
            f"and optimizer state, but a GPU has {size(capacity)}. Raise {setting} to {certain // capacity + 1} at "
            "the very least, and further to leave room for activations, or set cpu_offload"
        )
    copies = 1 if config.snapshot_every == 0 else _SNAPSHOT_SHARDS
    on_host = copies * (footprint.weights + footprint.optimizer) / workers
    on_device: float = footprint.gathered
    if config.cpu_offload:
        on_host += footprint.state(workers)
    else:
        on_device += footprint.state(workers)
    notify(
        f"on {count(workers, 'worker')}, the fewest allowed, each needs about {size(on_device)} of its GPU's "
        f"{size(capacity)} before activations, and up to {size(on_host)} of its node's memory for the state"
    )


@contextmanager
def explaining_shortage(footprint: Callable[[], Footprint | None], config: Config) -> Iterator[None]:
    """Add to a GPU's lack of memory what held it, and which setting helps. With no footprint, all is state."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if torch.cuda.is_initialized():  # The traceback still holds the activations.
            error.args = (f"{_explain(footprint(), config)}\n{error}",)
        raise


def _explain(footprint: Footprint | None, config: Config) -> str:
    free, capacity = torch.cuda.mem_get_info()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    state = allocated if footprint is None else 0 if config.cpu_offload else footprint.state(data_parallel_size())
    more_shards = "raise shard_size" if config.shard_size else "raise the minimum of workers"
    smaller_passes = {
        "lower micro_batch": config.micro_batch > 1,
        "set precision to bf16": config.precision != "bf16",
        "set activation_checkpointing": not config.activation_checkpointing,
    }
    for_passes = ", or ".join(advice for advice, helps in smaller_passes.items() if helps)
    holders = [
        (min(state, allocated), "in weights, gradients and optimizer state", f"{more_shards}, or set cpu_offload"),
        (
            max(allocated - state, 0),
            "in activations and gathered weights",
            for_passes or "shorten the samples, or list smaller modules in blocks=",
        ),
        (reserved - allocated, "in gaps between tensors", "set PYTORCH_ALLOC_CONF=expandable_segments:True"),
        (capacity - free - reserved, "outside torch, in NCCL or other processes", "look at nvidia-smi on that node"),
    ]
    held = ", ".join(f"{size(nbytes)} {where}" for nbytes, where, _ in holders)
    # What is free was too little for one tensor, which a pass asked for unless there was none.
    amounts = [nbytes + free * (number == (footprint is not None)) for number, (nbytes, _, _) in enumerate(holders)]
    advice = holders[amounts.index(max(amounts))][2]
    return f"the GPU's {size(capacity)} ran out, with about {held}; {advice}"


def _nbytes(tensors: Iterable[Tensor], itemsize: int | None = None) -> int:
    return sum(tensor.numel() * (itemsize or tensor.itemsize) for tensor in tensors)
