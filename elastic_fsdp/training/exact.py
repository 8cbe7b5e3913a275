"""Whether a run can be bit-identical at every world size, and what it takes."""

import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from elastic_fsdp.config import Config
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.training.model.blocks import has_rows
from elastic_fsdp.training.model.sharding import ShardedModel


def check_settings(config: Config) -> None:
    """Refuse settings that rule out `exact`. The driver calls this before any worker starts."""
    if config.exact and _is_hybrid(config):
        raise ConfigError(
            f"exact cannot hold with shard_size={config.shard_size}: hybrid sharding adds the groups' gradients in "
            "an order that depends on the number of workers. Leave out one of the two"
        )


def choose_kernels(config: Config, device_type: str) -> None:
    """Ask for deterministic kernels. Call it before CUDA starts, which is when cuBLAS reads its setting."""
    if config.exact:
        # Kernels for dynamic shapes are chosen by the shapes that a rank happens to have seen.
        torch._dynamo.config.automatic_dynamic_shapes = False  # Documented, despite the underscore.
    if config.exact and device_type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    elif _wants_exact(config, device_type) and torch.get_num_threads() > 1:
        # Threads race in a few kernels, such as the backward pass of indexing.
        torch.use_deterministic_algorithms(True, warn_only=not config.exact)
    else:
        return
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def decide_exact(
    config: Config,
    sharded: ShardedModel,
    optimizers_obstacle: str | None,
    notify: Callable[[str], None],
) -> bool:
    """Whether the run is exact. An obstacle is an error where `exact` is set, and a notice where it is the default."""
    if not _wants_exact(config, sharded.mesh.device_type):
        return False
    obstacle = None
    with_rows = filter(has_rows, sharded.parameters.values())
    replicated = any(not cast(DTensor, parameter).placements[-1].is_shard() for parameter in with_rows)
    if _is_hybrid(config) or sharded.mesh.ndim > 1 or replicated:
        obstacle = "replicas add their gradients in an order that depends on the number of workers"
    elif config.compile and not config.exact:
        obstacle = "compile picks kernels by the shapes that a worker has seen, unless exact is set"
    else:
        obstacle = optimizers_obstacle
    if obstacle and config.exact:
        raise ConfigError(f"exact is set, but cannot hold: {obstacle}. Change that, or leave exact out")
    if obstacle:
        notify(f"the weights will agree across world sizes only up to rounding: {obstacle}")
    return obstacle is None


def conditions(config: Config, device: torch.device) -> dict[str, Any]:
    """What the bits of a result depend on, besides the training itself. Checkpoints hold it."""
    if device.type == "cuda":
        machine: dict[str, Any] = {"hardware": torch.cuda.get_device_name(device)}
    else:
        machine = {"hardware": torch.backends.cpu.get_cpu_capability(), "threads": torch.get_num_threads()}
    return {"torch": str(torch.__version__), **machine, "precision": config.precision}


def report_changes(saved: Mapping[str, Any], now: Mapping[str, Any], notify: Callable[[str], None]) -> None:
    """Name the `conditions` that differ from a checkpoint's."""
    changes = [f"{key} from {saved[key]} to {now[key]}" for key in now if key in saved and saved[key] != now[key]]
    if changes:
        notify(f"the weights may differ by rounding from those of an undisturbed run: changed {', '.join(changes)}")


def _wants_exact(config: Config, device_type: str) -> bool:
    return device_type == "cpu" if config.exact is None else config.exact


def _is_hybrid(config: Config) -> bool:
    """Whether the run can ever have more than one group of shards."""
    return config.shard_size is not None and max(config.world_sizes) > config.shard_size
