"""Whether a run can be bit-identical at every world size, and what it takes."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from elastic_fsdp.config import Config
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.optim.probe import is_elementwise


def wants_exact(config: Config, device_type: str) -> bool:
    return device_type == "cpu" if config.exact is None else config.exact


def choose_kernels(config: Config, device_type: str) -> None:
    """Call before CUDA starts, which is when cuBLAS reads its setting."""
    if config.exact and device_type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    elif wants_exact(config, device_type) and torch.get_num_threads() > 1:
        # Threads race in a few kernels, such as the backward pass of indexing.
        torch.use_deterministic_algorithms(True, warn_only=not config.exact)
    else:
        return
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def decide_exact(
    config: Config,
    sharded: ShardedModel,
    optimizers: list[Optimizer],
    trials: Callable[[], list[Optimizer]],
    notify: Callable[[str], None],
) -> bool:
    """Refuse where `exact` was asked for and cannot hold; say so where it was only the default."""
    mesh = sharded.mesh
    if not wants_exact(config, mesh.device_type):
        return False
    obstacle = None
    if is_hybrid(config) or mesh.ndim > 1 or not all(p.placements[-1].is_shard() for p in sharded.root.parameters()):  # type: ignore[attr-defined]
        obstacle = "replicas add their gradients in an order that depends on the number of workers"
    elif config.compile and not config.exact:
        obstacle = "compile picks kernels by the shapes that a worker has seen, unless exact is set"
    else:
        for index, optimizer in enumerate(optimizers):
            if not is_elementwise(functools.partial(lambda i: trials()[i], index)):
                fused = any(group.get("fused") for group in optimizer.param_groups)
                obstacle = f"the result of {type(optimizer).__name__} depends on where the parameters are cut"
                obstacle += " (try it without fused=True)" if fused else ""
    if obstacle and config.exact:
        raise ConfigError(f"exact is set, but cannot hold: {obstacle}. Change that, or leave exact out")
    if obstacle:
        notify(f"the weights will agree across world sizes only up to rounding: {obstacle}")
    return obstacle is None


def conditions(device: torch.device) -> dict[str, Any]:
    """What the bits of a result depend on, besides the training itself."""
    if device.type == "cuda":
        return {"torch": str(torch.__version__), "hardware": torch.cuda.get_device_name(device)}
    hardware = torch.backends.cpu.get_cpu_capability()
    return {"torch": str(torch.__version__), "hardware": hardware, "threads": torch.get_num_threads()}


def changed_conditions(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    changes = [f"{key} from {saved[key]} to {now[key]}" for key in now if key in saved and saved[key] != now[key]]
    if not changes:
        return None
    return f"the weights may differ by rounding from those of an undisturbed run: changed {', '.join(changes)}"


def check_settings(config: Config) -> None:
    """Refuse settings that cannot be honoured together."""
    if config.exact and is_hybrid(config):
        raise ConfigError(
            f"exact cannot hold with shard_size={config.shard_size}: hybrid sharding adds the groups' gradients in "
            "an order that depends on the number of workers. Leave out one of the two"
        )


def is_hybrid(config: Config) -> bool:
    """Whether the run can ever have more than one group of shards."""
    return config.shard_size is not None and max(config.world_sizes) > config.shard_size
