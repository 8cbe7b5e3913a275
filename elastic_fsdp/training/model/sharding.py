"""From the factory's model to a sharded one. Until `shard`, nothing here needs the device or the other ranks."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from elastic_fsdp.config import Config
from elastic_fsdp.distributed.dtensor import chunk, local
from elastic_fsdp.distributed.fqn import parameters
from elastic_fsdp.distributed.mesh import build_mesh, data_parallel_size, own_shard
from elastic_fsdp.errors import ConfigError, RecipeError
from elastic_fsdp.text import listing
from elastic_fsdp.training.model.blocks import (
    Blueprint,
    check_model,
    find_blocks,
    has_rows,
    self_contained,
    vocabulary_layers,
)
from elastic_fsdp.training.model.precision import cast_inputs
from elastic_fsdp.training.model.proxy import make_proxy
from elastic_fsdp.training.model.recompute import recomputed, recomputed_with_state

Place = tuple[nn.Module, str]  # A module, and the name of one of its own parameters or buffers.


class PlacedTensor(NamedTuple):
    tensor: Tensor
    places: list[Place]  # Several, if it is tied.

    def replace(self, new: Tensor) -> None:
        for module, name in self.places:
            setattr(module, name, new)

    def hand_over(self, name: str) -> None:
        """Give this parameter's attributes and hooks to the one that has taken its place, and make it a proxy of that.

        The model may still refer to it, from a list or a closure.
        """
        old, place = self.tensor, self.places[0]
        new = getattr(*place)
        if new is old:
            return
        vars(new).update(vars(old) | vars(new))
        # Nothing public lists a tensor's hooks. The dictionaries themselves move, so that the hooks' handles work.
        for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if hooks := getattr(old, kind):
                setattr(new, kind, hooks)
                setattr(old, kind, None)
        assert isinstance(old, nn.Parameter)
        make_proxy(old, name, lambda _: getattr(*place))


class Root(nn.Module):
    """The outermost FSDP unit. A pass runs between `enter` and `leave`, so it may call submodules directly.

    The pass is the body of the user's loop, and no function that a `forward` could call. So FSDP's two hooks are run
    from here, although nothing public lists them.
    """

    def __init__(self, model: nn.Module, factory: Callable[[], nn.Module] | None) -> None:
        super().__init__()
        self.model = model
        self.rebuild = functools.partial(factory) if factory else None  # A module would become a child.
        self.started = False  # Whether FSDP has fixed its types and streams, which it does in the first pass.
        # Stands in for the forward hooks of a model that is a unit of its own, which the loss may never call.
        self.after_unshard: Callable[[], None] = lambda: None

    def enter(self) -> None:
        self.started = True
        for hook in self._forward_pre_hooks.values():
            hook(self, (None,), {})  # On a GPU, FSDP of torch 2.11 fails on a call without arguments.
        if isinstance(self.model, FSDPModule):
            self.model.unshard()
            self.after_unshard()

    def leave(self, loss: Tensor | None) -> Any:
        for hook in self._forward_hooks.values():
            loss = hook(self, (), loss)
        return loss

    def forward(self) -> None:
        """FSDP takes only modules that have this method."""


@dataclass(frozen=True)
class PreparedModel:
    """A model whose parameters are on the meta device, unless the recipe sharded it."""

    model: nn.Module
    shards: dict[str, Tensor]  # This rank's rows of the parameters that the factory gave values.


@dataclass(frozen=True)
class ShardedModel:
    """One model, or several as the members of a `ModuleDict`."""

    model: nn.Module
    roots: tuple[Root, ...]  # One for each.
    mesh: DeviceMesh
    device: torch.device
    parameters: dict[str, nn.Parameter]  # By clean name.
    units: dict[nn.Module, dict[str, Place]]  # Each FSDP unit, with the parameters that it gathers.
    uninitialized: frozenset[int]  # The ids of the tensors that have memory, but no values from the factory.

    @classmethod
    def join(cls, parts: Mapping[str, "ShardedModel"]) -> "ShardedModel":
        first, *others = parts.values()
        if not others:
            return first
        model = nn.ModuleDict({name: part.model for name, part in parts.items()})
        roots = tuple(root for part in parts.values() for root in part.roots)
        units = {unit: places for part in parts.values() for unit, places in part.units.items()}
        uninitialized = frozenset().union(*(part.uninitialized for part in parts.values()))
        return cls(model, roots, first.mesh, first.device, parameters(model), units, uninitialized)

    @functools.cached_property
    def outermost(self) -> list[Any]:
        """The units that stay whole throughout a pass."""
        return [unit for root in self.roots for unit in (root, root.model) if unit in self.units]

    def reshard(self) -> None:
        for unit in self.units:
            cast(FSDPModule, unit).reshard()


def prepare(model: nn.Module, config: Config, *, blank: bool = False) -> PreparedModel:
    """Keep only this rank's rows, so that neither the host nor later the GPU holds a whole model for it.

    A `blank` model keeps no rows, and so suits any rank.
    """
    check_model(model)
    shards = {}
    if _is_plain(model):
        for name, placed in find_tensors(model, nn.Module.named_parameters).items():
            whole = placed.tensor
            if not whole.is_meta and not blank:
                rows = chunk(whole.detach(), *own_shard(config.shard_size)) if has_rows(whole) else whole.detach()
                shards[name] = rows.to("cpu", copy=True, memory_format=torch.contiguous_format)
            on_meta = nn.Parameter(torch.empty(whole.shape, dtype=whole.dtype, device="meta"), whole.requires_grad)
            placed.replace(on_meta)
            placed.hand_over(name)
    return PreparedModel(model, shards)


def can_be_blank(model: nn.Module) -> bool:
    """Whether a restore gives back all that `prepare` would take from a blank model."""
    if not _is_plain(model):
        return False
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return all(id(parameter) in saved for parameter in model.parameters())


def shard(
    prepared: PreparedModel,
    blueprint: Blueprint,
    config: Config,
    device: torch.device,
    notify: Callable[[str], None],
    shared_mesh: DeviceMesh | None = None,
) -> ShardedModel:
    """Apply FSDP, on the mesh of any earlier model, and put this rank's rows in their place. It is collective."""
    model = prepared.model
    unsharded = find_tensors(model, nn.Module.named_parameters)
    blocks = find_blocks(model, blueprint.blocks)
    _wrap_forwards(blocks or [model], config)
    embedding, head = vocabulary_layers(model, blueprint)
    blocks = [*(layer for layer in (embedding, head) if layer is not None and layer not in blocks), *blocks]
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # cuDNN would move the weights out of the memory into which FSDP gathers each update.
            module.flatten_parameters = lambda: None  # type: ignore[method-assign]
    mesh = _recipe_mesh(model, config, device, notify)
    if mesh is None:
        mesh = shared_mesh or build_mesh(device.type, config.shard_size)
    elif shared_mesh and mesh.shape != shared_mesh.shape:
        raise RecipeError(f"one model is sharded on {shared_mesh}, and another on {mesh}; use one mesh for all")
    else:
        blocks = []  # The recipe has chosen its units.

    root = Root(model, blueprint.factory)
    in_bf16 = _apply_fsdp(root, blocks, mesh, config)
    for placed in unsharded.values():
        if not has_rows(placed.tensor):
            whole = placed.tensor.detach().to("meta" if placed.tensor.is_meta else device)
            replicated = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)
            placed.replace(nn.Parameter(replicated, placed.tensor.requires_grad))
    units = _find_units(root)
    if head in blocks and isinstance(head, FSDPModule):
        head.set_reshard_after_forward(False)  # The backward pass begins with it.
    if in_bf16:
        # The batch itself is not cast, so that targets keep their precision.
        modules = {*in_bf16, model, *(module for module, _ in units[root].values())} - {root}
        cast_inputs(model, modules, device, may_wait=device.type == "cpu" or bool(config.exact))
    uninitialized = _materialize(root, prepared.shards, device, config.cpu_offload)
    for name, placed in unsharded.items():
        if type(placed.tensor) is nn.Parameter:
            placed.hand_over(name)
    return ShardedModel(model, (root,), mesh, device, parameters(model), units, uninitialized)


def find_tensors(model: nn.Module, members: Callable[..., Iterator[tuple[str, Tensor]]]) -> dict[str, PlacedTensor]:
    """Each tensor under its first name. `members` is `nn.Module.named_parameters` or `nn.Module.named_buffers`."""
    first_names: dict[int, str] = {}
    found: dict[str, PlacedTensor] = {}
    for path, module in model.named_modules():
        for name, tensor in members(module, recurse=False, remove_duplicate=False):
            first_name = first_names.setdefault(id(tensor), f"{path}.{name}" if path else name)
            found.setdefault(first_name, PlacedTensor(tensor, [])).places.append((module, name))
    return found


def hook_beside_fsdp(
    unit: nn.Module, when: Literal["before gathering", "after gathering", "before freeing"], hook: Callable[..., Any]
) -> None:
    """Run a forward hook right beside FSDP's own. Nothing public puts a hook between two others."""
    hook = torch.compiler.disable(hook)
    hooks: Any = unit._forward_hooks if when == "before freeing" else unit._forward_pre_hooks
    keys = list(hooks)
    fsdp = next(key for key in keys if "fsdp._fully_shard" in (getattr(hooks[key], "__module__", None) or ""))
    unit.register_forward_hook(hook) if when == "before freeing" else unit.register_forward_pre_hook(hook)
    for later in keys[keys.index(fsdp) + (when == "after gathering") :]:
        hooks.move_to_end(later)


def _is_plain(model: nn.Module) -> bool:
    has_units = any(isinstance(module, FSDPModule) for module in model.modules())
    return not has_units and all(type(p) is nn.Parameter for p in model.parameters())


def _apply_fsdp(root: Root, blocks: list[nn.Module], mesh: DeviceMesh, config: Config) -> list[nn.Module]:
    """Returns the units that compute in bf16."""
    model = root.model
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if config.cpu_offload else OffloadPolicy()
    bf16 = config.precision == "bf16"
    # Batch normalisation needs weights of the same type as its running statistics, so it keeps both.
    norms = [m for m in model.modules() if bf16 and hasattr(m, "running_mean") and _unsharded(m) and m is not model]
    others = [*self_contained(model, [block for block in blocks if block not in norms]), root]
    no_rows = {parameter for parameter in model.parameters() if not has_rows(parameter)}
    for unit in [*self_contained(model, norms), *others]:
        policy = MixedPrecisionPolicy()
        if bf16 and unit not in norms:
            trained = {p.dtype for p in _unsharded(unit) if p.requires_grad}
            reduce_dtype = trained.pop() if trained else torch.float32
            policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype, cast_forward_inputs=False)
        fully_shard(unit, mesh=mesh, mp_policy=policy, offload_policy=offload, ignored_params=no_rows)
    if isinstance(model, FSDPModule):
        model.set_reshard_after_forward(False, recurse=False)
    return others if bf16 else []


def _unsharded(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if has_rows(p) and not isinstance(p, DTensor)]


def _wrap_forwards(blocks: list[nn.Module], config: Config) -> None:
    # Replacing `forward` leaves the names alone, and keeps FSDP's hooks outside what is compiled or recomputed.
    for block in blocks:
        # Left to recompute a block, the compiler gives up on all of it at the first thing that it cannot trace. That
        # is kept for `exact`, whose bits depend on it.
        compiler_recomputes = config.compile and config.exact and not list(block.buffers())
        if config.activation_checkpointing:
            if compiler_recomputes:
                block.forward = functools.partial(recomputed, block.forward)
            for module in block.modules():
                # A transformers model would append to its key-value cache again when a block is recomputed.
                if getattr(getattr(module, "config", None), "use_cache", False):
                    module.config.use_cache = False  # type: ignore[union-attr]
        if config.compile:
            block.forward = torch.compile(block.forward, dynamic=False if config.exact else None)
        if config.activation_checkpointing and not compiler_recomputes:
            block.forward = recomputed_with_state(block, block.forward)


def _recipe_mesh(
    model: nn.Module, config: Config, device: torch.device, notify: Callable[[str], None]
) -> DeviceMesh | None:
    """The mesh of a model that the recipe sharded itself, or None if it did not."""
    sharded = {name: p for name, p in model.named_parameters() if isinstance(p, DTensor)}
    if not sharded:
        return None
    mesh = next(iter(sharded.values())).device_mesh
    managed = {id(p) for m in model.modules() if isinstance(m, FSDPModule) for p in m.parameters()}
    for name, parameter in sharded.items():
        *outer, inner = parameter.placements
        data_parallel = all(isinstance(each, Replicate) for each in outer) and type(inner) in (Shard, Replicate)
        if not data_parallel or id(parameter) not in managed or parameter.device_mesh != mesh:
            raise RecipeError(
                f"{name} is placed as {list(parameter.placements)} on {parameter.device_mesh}. Only fully_shard on "
                "one mesh is supported, because every worker gets its own samples: no tensor or expert parallelism"
            )
    if mesh.size() != data_parallel_size() or mesh.device_type != device.type:
        raise RecipeError(
            f"the model shards itself over {mesh.size()} {mesh.device_type} workers, but the run has "
            f"{data_parallel_size()} on {device.type}; build the mesh from torch.distributed.get_world_size()"
        )
    if config.shard_size not in (None, mesh.size(-1)):
        raise ConfigError(
            f"shard_size is {config.shard_size}, but the model shards itself over {mesh.size(-1)} "
            "workers; leave out one of the two"
        )
    settings = {"precision": config.precision != "fp32", "cpu_offload": config.cpu_offload}
    if chosen := [name for name, is_set in settings.items() if is_set]:
        notify(f"the modules that the model shards itself follow their own policies, not {listing(chosen)}")
    return mesh


def _find_units(root: Root) -> dict[nn.Module, dict[str, Place]]:
    units: dict[nn.Module, dict[str, Place]] = {root: {}}
    unit_at: dict[str, Any] = {}  # By each module's path. Parents come before their children.
    for path, module in root.model.named_modules():
        unit_at[path] = module if isinstance(module, FSDPModule) else unit_at.get(path.rpartition(".")[0], root)
        units.setdefault(unit_at[path], {})
    for name, placed in find_tensors(root.model, nn.Module.named_parameters).items():
        if has_rows(placed.tensor):
            units[unit_at[name.rpartition(".")[0]]][name] = placed.places[0]
    for places in units.values():
        tensors = {name: getattr(*place) for name, place in places.items()}
        if ignored := [name for name, p in tensors.items() if not isinstance(p, DTensor)]:
            raise RecipeError(f"the model keeps {listing(ignored)} out of FSDP; drop ignored_params")
        dtypes = {p.dtype: name for name, p in tensors.items() if p.requires_grad}
        if len(dtypes) > 1:
            raise RecipeError(
                f"{listing(f'{name} ({dtype})' for dtype, name in dtypes.items())} are trained in one FSDP unit, "
                "which needs one dtype; convert the model, or give each its own entry in blocks="
            )
    return units


@torch.no_grad()
def _materialize(root: Root, shards: dict[str, Tensor], device: torch.device, offload: bool) -> frozenset[int]:
    """Give every tensor memory on its device, and empty `shards` into it. Returns the ids of those with no values."""
    model = root.model
    buffers = find_tensors(model, nn.Module.named_buffers)  # Before their ties are lost.
    uninitialized: list[Tensor] = []
    on_meta = {name for name, parameter in model.named_parameters() if parameter.is_meta}
    if on_meta:
        # Unlike `to_empty`, this keeps the values of what a module moves with its tensors, such as a metric's state.
        root._apply(lambda tensor: _on_device(tensor, device, offload))
    for name, parameter in model.named_parameters():
        if name in shards:
            local(parameter).copy_(shards.pop(name))
        elif name in on_meta and parameter.numel():
            uninitialized.append(parameter)
    for buffer in buffers.values():
        if buffer.tensor.is_meta:
            uninitialized.append(torch.zeros_like(buffer.tensor, device=device))
            buffer.replace(uninitialized[-1])
        else:
            buffer.replace(buffer.tensor.to(device))
    return frozenset(map(id, uninitialized))


def _on_device(tensor: Tensor, device: torch.device, offload: bool) -> Tensor:
    if tensor.is_meta:
        return torch.empty_like(tensor, device="cpu" if offload and isinstance(tensor, DTensor) else device)
    return tensor if isinstance(tensor, DTensor) else tensor.to(device)
