"""Gives values to the tensors of a model that was built on the meta device, without ever holding all of it.

The modules' own init methods run on whole stand-in tensors, so their results do not depend on the world size.
A stand-in has memory only while it is in use; in between, each rank keeps its own rows in the real shard.
"""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # Its documented home, despite the underscore.

from elastic_fsdp.distributed.dtensor import fill, gathered
from elastic_fsdp.distributed.fqn import WRAPPERS, cleaner
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import listing
from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.model.adapters import derived_tensors
from elastic_fsdp.training.model.sharding import ShardedModel, find_tensors

InitMethods = Iterator[tuple[str, Callable[[], object]]]  # Each with the label that seeds it, which must never change.

_RESIDENT_BYTES = 32 * 2**20  # Idle stand-ins lose their memory beyond this.
_REBUILT_BYTES = 128 * 2**20  # The most that the parameters taken from constructors may hold.
_CONSTRUCTORS = {
    *(torch.arange, torch.as_tensor, torch.empty, torch.eye, torch.full, torch.linspace, torch.logspace),
    *(torch.ones, torch.rand, torch.randint, torch.randn, torch.randperm, torch.tensor, torch.zeros),
    *(torch.tril_indices, torch.triu_indices, torch.hann_window, torch.hamming_window),
}


def initialize(sharded: ShardedModel, loaded: Iterable[Any], seed: int, first: int = 0) -> None:
    """Fill the tensors that the factory left without values, except the `loaded` ones. It is collective.

    `first` is the number of the first of these models among the job's. Each draws other values.
    """
    # A state_dict hook may have shown a copy of a tensor, which gets its values when the copy is loaded.
    uninitialized = sharded.uninitialized - {id(value) for value in loaded}
    if not uninitialized:
        return
    for number, root in enumerate(sharded.roots, first):
        derived = [(tensor, value) for tensor, value in derived_tensors(root.model) if id(tensor) in uninitialized]
        wanted = uninitialized - {id(tensor) for tensor, _ in derived}
        left = _run_init_methods(root.model, wanted, seed, number, sharded.device)
        if left and root.rebuild:
            left = _take_from_constructors(left, root.rebuild)
        if left:
            names = map(cleaner(root.model), left)
            other_way = "" if root.rebuild else "give job.shard a function that builds the model, "
            raise RecipeError(
                f"the model is on the meta device, and nothing gives values to {listing(names)}. "
                f"Set them in a reset_parameters() method of their module, {other_way}or load them through init_from"
            )
        with torch.no_grad():
            for tensor, value in derived:
                fill(tensor, value())


@dataclass
class _Page:
    target: Tensor  # The model's own tensor, sharded or not.
    whole: Tensor  # Its stand-in, which starts as NaN.
    storage: torch.UntypedStorage  # The stand-in's. Holding it keeps its id.
    written: bool = False
    complete: bool = False  # No NaN is left.


class _Pager(TorchDispatchMode):
    """Gives a stand-in memory when an operation touches it, and takes it from those that have lain idle longest."""

    def __init__(self, pages: Iterable[_Page]) -> None:
        super().__init__()
        self._pages = {id(page.storage): page for page in pages}
        self._resident: dict[int, _Page] = {}  # The least recently used comes first.
        self._bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) in (Tensor, nn.Parameter)]
        keys = [id(tensor.untyped_storage()) for tensor in plain if tensor.layout == torch.strided]
        self._bring_in({key: self._pages[key] for key in keys if key in self._pages})
        return func(*args, **(kwargs or {}))

    def evict(self, keep: Collection[int] = (), max_bytes: int = 0) -> None:
        """Copy stand-ins into their targets and free them, until at most `max_bytes` are resident."""
        for key in [key for key in self._resident if key not in keep]:
            if self._bytes <= max_bytes:
                break
            page = self._resident.pop(key)
            self._bytes -= page.whole.nbytes
            page.written = True
            # A NaN in any element makes the maximum NaN, with no temporary of the tensor's size.
            page.complete = not (page.whole.is_floating_point() and math.isnan(page.whole.max()))
            fill(page.target, page.whole)
            page.storage.resize_(0)

    def _bring_in(self, needed: dict[int, _Page]) -> None:
        absent = [page for key, page in needed.items() if key not in self._resident]
        if absent:
            self.evict(needed, _RESIDENT_BYTES - sum(page.whole.nbytes for page in absent))
        for key, page in needed.items():
            self._resident.pop(key, None)
            self._resident[key] = page
        for page in absent:
            page.storage.resize_(page.whole.nbytes)
            self._bytes += page.whole.nbytes
            if page.written:
                page.whole.copy_(gathered(page.target))
            else:
                page.whole.fill_(math.nan if page.whole.is_floating_point() else 0)


@torch.no_grad()
def _run_init_methods(
    model: nn.Module, wanted: Collection[int], seed: int, number: int, device: torch.device
) -> dict[str, Tensor]:
    """Initialize the tensors whose ids are `wanted`. Returns those that are still without values."""
    tensors = find_tensors(model, nn.Module.named_parameters) | find_tensors(model, nn.Module.named_buffers)
    methods = list(_init_methods(model, "", None, wanted))
    pages = {}
    for name, placed in tensors.items():
        real = placed.tensor
        paged = id(real) in wanted and real.numel() > 0
        # Any other tensor has its values already, so whatever is done to it must come to nothing.
        whole = torch.empty(real.shape, dtype=real.dtype, device=device if paged else "meta")
        if paged:
            pages[name] = _Page(real, whole, whole.untyped_storage())
        placed.replace(nn.Parameter(whole, real.requires_grad) if isinstance(real, nn.Parameter) else whole.detach())
        whole.untyped_storage().resize_(0)
    try:
        with _Pager(pages.values()) as pager:
            for label, method in methods:
                seed_all(seed, 0, number, f"initial values of {label}")
                method()
        pager.evict()
        for name, page in pages.items():
            # A method may assign a new tensor instead of writing to the old one.
            current = getattr(*tensors[name].places[0])
            if current is not None and not current.is_meta and current.untyped_storage() is not page.storage:
                fill(page.target, current)
                page.complete = True
    finally:
        for placed in tensors.values():
            placed.replace(placed.tensor)
    return {name: page.target for name, page in pages.items() if not page.complete}


def _init_methods(module: Any, path: str, inherited: Any, wanted: Collection[int], top: bool = True) -> InitMethods:
    """The methods in the order in which constructors would have run them. Only the `top` init_weights is run."""
    if not any(id(tensor) in wanted for tensor in (*module.parameters(), *module.buffers())):
        return
    # Looking at the class avoids wrappers that forward attributes to the module inside them.
    kind = type(module)
    per_module = module._init_weights if _has_method(module, "_init_weights", module) else inherited
    # In transformers, init_weights only applies _init_weights.
    inits_all = top and _has_method(module, "init_weights") and not hasattr(kind, "initialize_weights")
    for name, child in module.named_children():
        child_path = path if name in WRAPPERS else f"{path}.{name}"
        yield from _init_methods(child, child_path, per_module, wanted, top and not inits_all)
    for name in ("reset_parameters", "_reset_parameters"):
        if _has_method(module, name):
            yield f"{path}/{name}", getattr(module, name)
    if per_module:
        yield f"{path}/_init_weights", functools.partial(per_module, module)
    if inits_all:
        yield f"{path}/init_weights", module.init_weights
    if hasattr(kind, "peft_config") or "peft_config" in vars(module):
        yield from _adapter_methods(module, path)


def _adapter_methods(model: Any, prefix: str) -> InitMethods:
    """peft's adapters must start as no change at all, which their layers' own methods know nothing of."""
    for adapter, config in model.peft_config.items():
        how = getattr(config, "init_lora_weights", None)
        if how not in (True, False, "gaussian"):
            raise RecipeError(
                f"the peft adapter {adapter!r} cannot be initialised on the meta device, where only LoRA and DoRA "
                "with peft's usual initialisation can; build the base model with from_pretrained"
            )
        for path, layer in model.named_modules():
            if hasattr(type(layer), "reset_lora_parameters"):
                yield f"{prefix}.{path}/{adapter}", functools.partial(layer.reset_lora_parameters, adapter, how)


def _has_method(module: nn.Module, name: str, *args: Any) -> bool:
    """Whether the module's class has this method, and it can be called with `args`."""
    if not callable(getattr(type(module), name, None)):
        return False
    try:
        inspect.signature(getattr(module, name)).bind(*args)
    except TypeError:
        return False
    return True


class _ConstructOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CONSTRUCTORS:
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **kwargs)


def _take_from_constructors(wanted: dict[str, Tensor], factory: Callable[[], nn.Module]) -> dict[str, Tensor]:
    """Build the model again for tensors that only `__init__` computes, such as rotary tables. Returns the rest."""
    attributes = {name.rpartition(".")[2] for name in wanted}
    budget = _REBUILT_BYTES

    def keep_small(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        nonlocal budget
        if parameter.is_meta:
            return None
        if name in attributes and not hasattr(module, "reset_parameters") and parameter.nbytes <= budget:
            budget -= parameter.nbytes
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        with register_module_parameter_registration_hook(keep_small), _ConstructOnCpu():
            rebuilt = factory()
    except Exception:
        return wanted
    found = dict(rebuilt.named_parameters()) | dict(rebuilt.named_buffers())
    left = {}
    for name, target in wanted.items():
        value = found.get(name)
        if value is None or value.is_meta or value.shape != target.shape:
            left[name] = target
        else:
            fill(target, gathered(value))
    return left
