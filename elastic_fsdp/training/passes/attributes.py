"""State that modules keep in plain attributes: it is saved, and named where it differs from rank to rank."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.checkpoint.format import values
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.text import listing, size
from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.passes.attribute_use import Accesses, Slot, unused_among
from elastic_fsdp.training.passes.attribute_values import PLAIN, Fingerprinter, decode, encode, mark_arrays
from elastic_fsdp.training.passes.compiler import compiled_graphs
from elastic_fsdp.training.passes.findings import Findings

MAX_SAVED_BYTES = 64 * 2**20  # Of the tensors in one module's attributes.
MAX_CACHE_BYTES = 2**18  # The same, where a pass has set them just once. More are left for a pass to compute again.
_MISSING = object()


class Attributes:
    """Compares the modules' attributes before and after each step's passes.

    One that the passes write without reading it, such as a block's last output, is scratch. Any other that they change
    in two steps is carried from pass to pass. Buffers that are not `live` count too.
    """

    def __init__(
        self, model: nn.Module, live: Collection[int], hooks: Callable[[], int], device: torch.device, precision: str
    ) -> None:
        """`live` has ids, and `hooks` counts those of the model."""
        self._hooks = hooks
        clean = cleaner(model)
        self._modules = {clean(path): module for path, module in model.named_modules()}
        self._live = live
        self._fingerprinter = Fingerprinter(self._modules, live)
        self._device = device
        self._precision = precision
        self._built: dict[Slot, Any] = {}
        self._latest: dict[Slot, Any] = {}
        self._changed_before: set[Slot] = set()
        self._to_observe: list[Slot] = []
        self._accesses = Accesses(self._modules)
        self._scratch: set[Slot] = set()
        self._carried: set[Slot] = set()
        self._no_caches: set[str] = set()  # The modules whose loaded attributes are more than a cache.
        self._count = 1

    def mark_built(self) -> None:
        """Take the present values for the recipe's own. Only what changes from here on is saved."""
        self._built = self._latest = self._fingerprinter.take()

    @contextmanager
    def passes(self, count: int, findings: Findings, wrote_parameters: Callable[[], bool]) -> Iterator[None]:
        """Watch the passes of a step of `count` micro-batches."""
        before, hooks = self._fingerprinter.take(), self._hooks()
        # Compiled code reads attributes unseen.
        observed, self._to_observe = [] if compiled_graphs() else self._to_observe, []
        accesses = self._accesses = Accesses(self._modules)
        held = {slot: tensors for slot in observed if (tensors := self._own_tensors(slot))}
        with accesses.watch(observed), unused_among(held) as unused:
            yield
        self._count = count
        changed = self._changes(before, hooks)
        self._scratch.update(accesses.written - accesses.read)
        for slot in changed:
            has_graph = any(tensor.grad_fn for tensor in tensors_in(self._value(slot)))
            if slot in observed:
                replaced = slot in unused and _replaces(self._value(slot), held[slot])
                is_scratch = slot not in accesses.read or replaced or (slot in unused and has_graph)
            else:
                is_scratch = has_graph and (slot in self._changed_before or compiled_graphs() > 0)
            if is_scratch and slot not in self._carried:
                self._scratch.add(slot)
        changed = [slot for slot in changed if slot not in self._scratch]
        # A flag that goes with a write to parameters is that of an initialisation from the first data.
        flags = [slot for slot in changed if wrote_parameters() and _is_flag(self._value(slot))]
        carried = [slot for slot in changed if slot in self._changed_before or slot in flags]
        self._to_observe = [slot for slot in changed if slot not in self._changed_before]
        self._changed_before.update(changed)
        if carried := [slot for slot in carried if slot not in self._carried]:
            self._carried.update(carried)
            self.state(findings)  # Says now what could not be saved.
        if count > 1:  # With one micro-batch, every rank runs the same one.
            self._report(carried, [slot for slot in accesses.read - self._scratch if slot not in changed], findings)

    def next_pass(self) -> None:
        self._accesses.next_pass()

    @contextmanager
    def evaluation(self, count: int, findings: Findings) -> Iterator[None]:
        """Watch an evaluation of `count` micro-batches."""
        before, hooks = self._fingerprinter.take(), self._hooks()
        yield
        carried = [slot for slot in self._changes(before, hooks) if slot in self._carried]
        if count > 1:
            self._report(carried, [], findings)

    @contextmanager
    def extras(self, findings: Findings, models: Iterable[nn.Module]) -> Iterator[None]:
        """Watch the extras' `after_step`, to which scratch attributes show the last micro-batch of their rank."""
        accesses = Accesses(self._modules)
        hooks = self._hooks()
        scratch = [slot for slot in self._scratch if not isinstance(self._value(slot), bool)]
        with accesses.watch(scratch if self._count > 1 and not compiled_graphs() else []), ExitStack() as hooked:
            for model in models:  # Its own code may look at them, if an extra calls it.
                pause, go_on = (lambda *_, to=to: setattr(accesses, "paused", to) for to in (True, False))
                hooked.enter_context(model.register_forward_pre_hook(pause, prepend=True))
                hooked.enter_context(model.register_forward_hook(go_on, always_call=True))
            yield
        if self._hooks() > hooks:
            self._changes(self._latest, hooks)
        if names := listing(map(_name, sorted(accesses.read))):
            findings.add(
                f"extras read {names}",
                f"an extra or the loop reads {names}, which each worker has from its own last micro-batch. Unless "
                "that is only for a log, add to a buffer in the forward pass, and read that",
                obstacle=True,
            )

    def state(self, findings: Findings) -> dict[str, dict[str, Any]]:
        """The attributes that have changed since the model was built, by their module's path."""
        changed: dict[str, list[Slot]] = {}
        for slot in _changed(self._built, self._fingerprinter.take()):
            if slot not in self._scratch:
                changed.setdefault(slot[0], []).append(slot)
        state = {}
        for path, slots in changed.items():
            carried = not self._carried.isdisjoint(slots)
            is_cache = not carried and self._changed_before.issuperset(slots) and path not in self._no_caches
            # All of a module's changes or none, since a cache's length is of no use without the cache.
            try:
                limit = MAX_CACHE_BYTES if is_cache else MAX_SAVED_BYTES
                built = {name: self._built.get((path, name)) for _, name in slots}
                state[path] = {
                    "values": _encode_module(self._modules[path], built, limit),
                    "by passes": [name for name in built if (path, name) in self._changed_before],
                    "cache of": self._settings(path) if is_cache else None,
                }
            except CheckpointError as error:
                if not is_cache:
                    names = listing(map(_name, slots))
                    findings.add(
                        f"unsaved {names}",
                        f"training changes the attributes {names}, which a resume does not bring back: {error}. Use "
                        "buffers, get_extra_state, or an object that is tracked or an extra",
                        obstacle=carried,
                    )
        return state

    def load(self, state: Mapping[str, Mapping[str, Any]], *, edited: bool) -> None:
        """Leave out the caches that may be out of date, which is all of them if the model has been `edited`."""
        for path, module in self._modules.items():
            if (saved := state.get(path)) is None:
                continue
            holds_tensors = bool(tensors_in(saved["values"]))
            if saved["cache of"] and holds_tensors and (edited or saved["cache of"] != self._settings(path)):
                continue
            for name, (is_buffer, encoded) in saved["values"].items():
                value = decode(encoded, _get(module, name), self._device)
                if is_buffer:
                    module.register_buffer(name, value, persistent=False)
                else:
                    setattr(module, name, value)
            if not saved["cache of"]:
                self._no_caches.add(path)
            self._to_observe += [(path, name) for name in saved["by passes"]]
        self._changed_before.update(self._to_observe)
        self._latest = self._fingerprinter.take()

    def _changes(self, before: Mapping[Slot, Any], hooks_before: int) -> list[Slot]:
        """What has changed and is not scratch."""
        self._latest = self._fingerprinter.take()
        changed = _changed(before, self._latest)
        if changed and self._hooks() > hooks_before:
            # They record that hooks were installed, which a new process must do again.
            self._scratch.update(slot for slot in changed if _is_flag(self._value(slot)))
        return [slot for slot in changed if slot not in self._scratch]

    def _settings(self, path: str) -> str:
        """A digest of what a module may have computed a cache from: the numbers and words that it was built with."""
        module = self._modules[path]
        built = {name: self._built.get((path, name)) for name in sorted(vars(module)) if name != "training"}
        settings = [(name, value) for name, value in built.items() if value is not None and type(value) in PLAIN]
        return xxhash.xxh3_64_hexdigest(repr((settings, self._precision)).encode())

    def _own_tensors(self, slot: Slot) -> list[Tensor]:
        """The tensors in an attribute. Buffers have a watch of their own."""
        tensors = tensors_in(vars(self._modules[slot[0]]).get(slot[1]))
        return [] if any(id(tensor) in self._live for tensor in tensors) else tensors

    def _report(self, carried: list[Slot], set_once: list[Slot], findings: Findings) -> None:
        if names := listing(map(_name, carried)):
            findings.add(
                f"carried {names}",
                f"the model carries {names} from one forward pass to the next, and each worker's copy sees only that "
                "worker's micro-batches. If the loss depends on it, change it in the loop or in an extra's after_step. "
                "For a metric, give sums with the loss",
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
                    "the model's constructor, or outside the micro-batches",
                    obstacle=True,
                    digest=xxhash.xxh3_64_intdigest(tensor.double().cpu().numpy().tobytes()),
                )

    def _value(self, slot: Slot) -> Any:
        return _get(self._modules[slot[0]], slot[1])


def _is_flag(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_floating_point()
    return isinstance(value, bool) or (isinstance(value, int) and value == 1)


def _replaces(value: Any, old: list[Tensor]) -> bool:
    """Whether `value` is a tensor or a container of tensors, and has none of the `old` ones."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    gone = set(map(id, old))
    return all(isinstance(item, Tensor) and id(item) not in gone for item in items)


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


def _encode_module(module: nn.Module, built: dict[str, Any], max_bytes: int) -> dict[str, tuple[bool, Any]]:
    """Some of one module's attributes, each with whether it is a buffer. Raises if they cannot be saved."""
    # Nothing public tells which buffers are in the model's own state already.
    buffers, non_persistent = module._buffers, module._non_persistent_buffers_set
    found = {name: _get(module, name) for name in built if name not in buffers or name in non_persistent}
    tensors = tensors_in([mark_arrays(value) for value in found.values()])
    if any(isinstance(tensor, DTensor) for tensor in tensors):
        raise CheckpointError("they hold sharded tensors")
    if sum(tensor.numel() * tensor.itemsize for tensor in tensors) > max_bytes:
        raise CheckpointError(f"they take more than {size(max_bytes)}")
    encoded = {name: (name in buffers, encode(value, built[name])) for name, value in found.items()}
    values.dump("one of them", encoded)
    return encoded
