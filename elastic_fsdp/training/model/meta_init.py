"""Gives values to the tensors of a model that was built on the meta device, without ever holding all of it.

The modules' own init methods run on whole stand-in tensors, so their results do not depend on the world size.
A stand-in has memory only while it is in use; in between, each rank keeps its own rows in the real shard.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator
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
from elastic_fsdp.training.batches import map_tensors
from elastic_fsdp.training.model.sharding import places_of

_RESIDENT_BYTES = 32 * 2**20
_REBUILT_BYTES = 128 * 2**20
_CONSTRUCTORS = {
    *(torch.arange, torch.as_tensor, torch.empty, torch.eye, torch.full, torch.linspace, torch.logspace),
    *(torch.ones, torch.rand, torch.randint, torch.randn, torch.randperm, torch.tensor, torch.zeros),
    *(torch.tril_indices, torch.triu_indices, torch.hann_window, torch.hamming_window),
}


def initialize(
    model: nn.Module, uninitialized: Collection[int], factory: Callable[[], nn.Module], seed: int, device: torch.device
) -> None:
    """Fill the parameters and buffers whose ids are in `uninitialized`. It is collective."""
    if not uninitialized:
        return
    left = _run_init_methods(model, uninitialized, seed, device)
    if left:
        left = _take_from_constructors(left, factory)
    if left:
        raise RecipeError(
            f"the model is on the meta device, and nothing gives values to {listing(map(cleaner(model), left))}. "
            "Set them in a reset_parameters() method of their module, or load them through init_from"
        )


@dataclass
class _Page:
    target: Tensor
    whole: Tensor
    written: bool = False
    complete: bool = False


class _Pager(TorchDispatchMode):
    """Gives a stand-in memory when an operation touches it, and takes it from those that have lain idle longest."""

    def __init__(self) -> None:
        super().__init__()
        self._pages: dict[int, tuple[torch.UntypedStorage, _Page]] = {}
        self._resident: dict[int, _Page] = {}
        self._bytes = 0

    def add(self, target: Tensor, device: torch.device) -> _Page:
        page = _Page(target, torch.empty(target.shape, dtype=target.dtype, device=device))
        storage = page.whole.untyped_storage()
        self._pages[id(storage)] = storage, page  # Holding the storage keeps its identity.
        return page

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        needed: dict[int, _Page] = {}

        def note(tensor: Tensor) -> Tensor:
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                key = id(tensor.untyped_storage())
                needed.update({key: self._pages[key][1]} if key in self._pages else {})
            return tensor

        map_tensors((args, kwargs), note)
        if needed:
            self._bring_in(needed)
        return func(*args, **(kwargs or {}))

    def evict(self, keep: Collection[int] = (), room: int = -1) -> None:
        while self._bytes > room and (key := next((k for k in self._resident if k not in keep), None)) is not None:
            page = self._resident.pop(key)
            self._bytes -= page.whole.nbytes
            page.written = True
            # A NaN in any element makes the maximum NaN, with no temporary of the tensor's size.
            page.complete = not (page.whole.is_floating_point() and math.isnan(page.whole.max()))
            fill(page.target, page.whole)
            page.whole.untyped_storage().resize_(0)

    def _bring_in(self, needed: dict[int, _Page]) -> None:
        absent = {key: page for key, page in needed.items() if key not in self._resident}
        if absent:
            self.evict(needed, _RESIDENT_BYTES - sum(page.whole.nbytes for page in absent.values()))
        for key, page in needed.items():
            self._resident.pop(key, None)
            self._resident[key] = page
        for page in absent.values():
            whole, target = page.whole, page.target
            whole.untyped_storage().resize_(whole.nbytes)
            self._bytes += whole.nbytes
            if not page.written:
                whole.fill_(math.nan if whole.is_floating_point() else 0)
            else:
                whole.copy_(gathered(target))


@torch.no_grad()
def _run_init_methods(model: nn.Module, uninitialized: Collection[int], seed: int, device: torch.device) -> dict[str, Tensor]:
    """Returns the tensors that are still without values."""
    places = places_of(model, nn.Module.named_parameters) | places_of(model, nn.Module.named_buffers)
    real = {name: getattr(*where[0]) for name, where in places.items()}
    methods = list(_init_methods(model, "", None, uninitialized))
    pager, pages, stand_ins = _Pager(), {}, {}
    for name, tensor in real.items():
        if id(tensor) in uninitialized and tensor.numel():
            pages[name] = pager.add(tensor, device)
            stand_in = pages[name].whole
        else:  # It has its values already, so whatever is done to it must come to nothing.
            stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        stand_ins[name] = (
            nn.Parameter(stand_in, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else stand_in.detach()
        )
        stand_in.untyped_storage().resize_(0)
        for place in places[name]:
            setattr(*place, stand_ins[name])
    try:
        with pager:
            for label, method in methods:
                seed_all(seed, 0, 0, f"initial values of {label}")
                method()
        pager.evict()
        for name, page in pages.items():
            # A method may assign a new tensor instead of writing to the old one.
            now = getattr(*places[name][0])
            if now is not None and not now.is_meta and now.untyped_storage() is not page.whole.untyped_storage():
                fill(page.target, now)
                page.complete = True
    finally:
        for name, tensor in real.items():
            for place in places[name]:
                setattr(*place, tensor)
    return {name: page.target for name, page in pages.items() if not page.complete}


def _init_methods(
    module: nn.Module, path: str, inherited: Any, uninitialized: Collection[int], top: bool = True
) -> Iterator[tuple[str, Callable[[], object]]]:
    """The methods in the order in which constructors would have run them, each with a name to seed it by."""
    if not any(id(tensor) in uninitialized for tensor in (*module.parameters(), *module.buffers())):
        return
    # Looking at the class avoids wrappers that forward attributes to the module inside them.
    kind = type(module)
    per_module: Any = module._init_weights if _takes(module, "_init_weights", module) else inherited
    # In transformers, init_weights only applies _init_weights.
    whole = top and _takes(module, "init_weights") and not hasattr(kind, "initialize_weights")
    for name, child in module.named_children():
        wrapper = name in WRAPPERS
        yield from _init_methods(child, path if wrapper else f"{path}.{name}", per_module, uninitialized, top and not whole)
    for name in ("reset_parameters", "_reset_parameters"):
        if _takes(module, name):
            yield f"{path}/{name}", getattr(module, name)
    if per_module:
        yield f"{path}/_init_weights", lambda: per_module(module)
    if whole:
        yield f"{path}/init_weights", module.init_weights  # type: ignore[misc]
    if hasattr(kind, "peft_config") or "peft_config" in vars(module):
        yield from _adapter_methods(module, path)


def _adapter_methods(model: Any, prefix: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """peft's adapters must start as no change at all, which their layers' own methods know nothing of."""
    for adapter, config in model.peft_config.items():
        how = getattr(config, "init_lora_weights", None)
        if how not in (True, False, "gaussian") or getattr(config, "use_dora", False) or config.modules_to_save:
            raise RecipeError(
                f"the peft adapter {adapter!r} cannot be initialised on the meta device, where only plain LoRA "
                "can; build the base model with from_pretrained"
            )
        for path, layer in model.named_modules():
            if hasattr(type(layer), "reset_lora_parameters"):
                yield f"{prefix}.{path}/{adapter}", lambda m=layer, a=adapter, h=how: m.reset_lora_parameters(a, h)  # type: ignore[misc]


def _takes(module: nn.Module, name: str, *args: Any) -> bool:
    if not callable(getattr(type(module), name, None)):
        return False
    try:
        inspect.signature(getattr(module, name)).bind(*args)
    except TypeError:
        return False
    return True


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CONSTRUCTORS:
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **kwargs)


def _take_from_constructors(wanted: dict[str, Tensor], factory: Callable[[], nn.Module]) -> dict[str, Tensor]:
    """Some tensors, such as rotary tables, are computed only in `__init__`. Build those once more, for real."""
    attributes, budget = {name.rpartition(".")[2] for name in wanted}, _REBUILT_BYTES

    def keep_small(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        nonlocal budget
        if parameter.is_meta:
            return None
        if name in attributes and not hasattr(module, "reset_parameters") and parameter.nbytes <= budget:
            budget -= parameter.nbytes
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        with register_module_parameter_registration_hook(keep_small), _OnTheHost():
            twin = factory()
    except Exception:
        return wanted
    found = dict(twin.named_parameters()) | dict(twin.named_buffers())
    left = {}
    for name, target in wanted.items():
        value = found.get(name)
        if value is None or value.is_meta or value.shape != target.shape:
            left[name] = target
        else:
            fill(target, gathered(value))
    return left
