"""State that modules keep in plain attributes: it is saved, and named where it differs from rank to rank."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.checkpoint.format import values
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.text import listing, size
from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.model.recompute import MODULE_INTERNALS
from elastic_fsdp.training.passes.attribute_values import PLAIN, decode, encode, fingerprint
from elastic_fsdp.training.passes.compiler import compiled_graphs
from elastic_fsdp.training.passes.findings import Findings

Slot = tuple[str, str]  # A module's path, and a name. A module is no key, since the hash of a metric changes.

MAX_SAVED_BYTES = 64 * 2**20  # Of the tensors in one module's attributes.
MAX_CACHE_BYTES = 2**18  # The same, where a pass has set them just once. More are left for a pass to compute again.
_MISSING = object()


class Attributes:
    """Compares the modules' attributes before and after each step's passes.

    One that the passes write without reading it, such as a block's last output, is scratch. One that they change in
    two steps, and read before they change it, is carried from pass to pass. Buffers that are not `live` count too.
    """

    def __init__(self, model: nn.Module, live: Collection[Tensor], device: torch.device) -> None:
        clean = cleaner(model)
        self._modules = {clean(path): module for path, module in model.named_modules()}
        self._live = {id(tensor) for tensor in live}
        self._device = device
        self._built: dict[Slot, Any] = {}
        self._hooks = 0
        self._changed_before: set[Slot] = set()
        self._to_observe: list[Slot] = []
        self._scratch: set[Slot] = set()
        self._carried: set[Slot] = set()

    def mark_built(self) -> None:
        """Take the present values for the recipe's own. Only what changes from here on is saved."""
        self._built = self._fingerprints()
        self._hooks = self._count_hooks()

    @contextmanager
    def passes(self, count: int, findings: Findings, wrote_parameters: Callable[[], bool]) -> Iterator[None]:
        """Watch the passes of a step of `count` micro-batches."""
        before = self._fingerprints()
        observed, self._to_observe = self._to_observe, []
        with self._reads_of(observed) as read:
            yield
        changed = [slot for slot in _changed(before, self._fingerprints()) if slot not in self._scratch]
        if changed and self._count_hooks() > self._hooks:
            # They record that hooks were installed, which a new process must do again.
            self._scratch.update(slot for slot in changed if isinstance(self._value(slot), bool))
            self._hooks = self._count_hooks()
        for slot in changed:
            if any(tensor.grad_fn for tensor in tensors_in(self._value(slot))) or (
                slot in observed and slot not in read
            ):
                self._scratch.add(slot)
        changed = [slot for slot in changed if slot not in self._scratch]
        # A flag that goes with a write to parameters is that of an initialisation from the first data.
        carried = [slot for slot in changed if slot in self._changed_before or wrote_parameters()]
        if not compiled_graphs():  # Compiled code reads attributes unseen.
            self._to_observe = [slot for slot in changed if slot not in self._changed_before]
        self._changed_before.update(changed)
        if carried := [slot for slot in carried if slot not in self._carried]:
            self._carried.update(carried)
            self.state(findings)  # Says now what could not be saved.
        if count > 1:  # With one micro-batch, every rank runs the same one.
            self._report(carried, [slot for slot in read if slot not in changed], findings)

    def state(self, findings: Findings) -> dict[str, dict[str, Any]]:
        """The attributes that have changed since the model was built, by their module's path."""
        changed: dict[str, list[Slot]] = {}
        for slot in _changed(self._built, self._fingerprints()):
            if slot not in self._scratch:
                changed.setdefault(slot[0], []).append(slot)
        state = {}
        for path, slots in changed.items():
            carried = not self._carried.isdisjoint(slots)
            is_cache = not carried and self._changed_before.issuperset(slots)
            # All of a module's changes or none, since a cache's length is of no use without the cache.
            try:
                limit = MAX_CACHE_BYTES if is_cache else MAX_SAVED_BYTES
                state[path] = _encode_module(self._modules[path], [name for _, name in slots], limit)
            except CheckpointError as error:
                if not is_cache:
                    names = listing(map(_name, slots))
                    findings.add(
                        f"unsaved {names}",
                        f"training changes the attributes {names}, which a resume does not bring back: {error}. Use "
                        "buffers, get_extra_state, or the state of an extra",
                        obstacle=carried,
                    )
        return state

    def load(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for path, module in self._modules.items():
            for name, (is_buffer, encoded) in state.get(path, {}).items():
                value = decode(encoded, _get(module, name), self._device)
                if is_buffer:
                    module.register_buffer(name, value, persistent=False)
                else:
                    setattr(module, name, value)

    def _report(self, carried: list[Slot], set_once: list[Slot], findings: Findings) -> None:
        if names := listing(map(_name, carried)):
            findings.add(
                f"carried {names}",
                f"the model carries {names} from one forward pass to the next, and each worker's copy sees only that "
                "worker's micro-batches. If the loss depends on it, change it in an extra's after_step. For a metric, "
                "return sums from Recipe.loss",
                obstacle=True,
            )
        for slot in sorted(set_once):
            value = self._value(slot)
            # Caches differ in length, and what was computed from data differs in value.
            if isinstance(value, float) or (type(value) is Tensor and value.is_floating_point()):
                tensor = torch.as_tensor(value)
                findings.add(
                    f"set once {_name(slot)} {tensor.shape}",
                    f"each worker has set {_name(slot)} from its own first micro-batch. Compute it in "
                    "Recipe.model, or in an extra",
                    obstacle=True,
                    digest=xxhash.xxh3_64_intdigest(tensor.double().cpu().numpy().tobytes()),
                )

    @contextmanager
    def _reads_of(self, slots: list[Slot]) -> Iterator[set[Slot]]:
        """Collect those of the `slots` that are read while they still hold their present value."""
        watched = {(id(self._modules[slot[0]]), slot[1]): (slot, self._value(slot)) for slot in slots}
        read: set[Slot] = set()

        def observing(original: Any) -> Callable[[Any, str], Any]:
            def get(module: Any, name: str) -> Any:
                if (found := watched.get((id(module), name))) and _get(module, name) is found[1]:
                    read.add(found[0])
                return original(module, name)

            return get

        with ExitStack() as stack:
            for kind in {type(self._modules[path]) for path, _ in slots}:
                stack.enter_context(patch.object(kind, "__getattribute__", observing(kind.__getattribute__)))
            yield read

    def _count_hooks(self) -> int:
        # Nothing public lists a module's hooks.
        return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in self._modules.values())

    def _value(self, slot: Slot) -> Any:
        return _get(self._modules[slot[0]], slot[1])

    def _fingerprints(self) -> dict[Slot, Any]:
        found = {}
        for path, module in self._modules.items():
            attributes = vars(module)
            for name in attributes.keys() - MODULE_INTERNALS:
                value = attributes[name]
                found[path, name] = value if type(value) in PLAIN else fingerprint(value, self._live)
            for name, buffer in attributes["_buffers"].items():
                found[path, name] = fingerprint(buffer, self._live)
        return found


def _name(slot: Slot) -> str:
    return ".".join(slot).removeprefix(".")


def _get(module: nn.Module, name: str) -> Any:
    attributes = vars(module)
    return attributes.get(name, attributes["_buffers"].get(name))


def _changed(before: Mapping[Slot, Any], after: Mapping[Slot, Any]) -> list[Slot]:
    if before == after:
        return []
    # In lists, a NaN equals itself.
    return sorted(slot for slot, value in after.items() if [before.get(slot, _MISSING)] != [value])


def _encode_module(module: nn.Module, names: list[str], max_bytes: int) -> dict[str, tuple[bool, Any]]:
    """Some of one module's attributes, each with whether it is a buffer. Raises if they cannot be saved."""
    # Nothing public tells which buffers are in the model's own state already.
    buffers, non_persistent = module._buffers, module._non_persistent_buffers_set
    found = {name: _get(module, name) for name in names if name not in buffers or name in non_persistent}
    tensors = tensors_in(found)
    if any(isinstance(tensor, DTensor) for tensor in tensors):
        raise CheckpointError("they hold sharded tensors")
    if sum(tensor.numel() * tensor.itemsize for tensor in tensors) > max_bytes:
        raise CheckpointError(f"they take more than {size(max_bytes)}")
    encoded = {name: (name in buffers, encode(value)) for name, value in found.items()}
    values.dump("one of them", encoded)
    return encoded
