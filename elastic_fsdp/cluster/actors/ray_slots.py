"""The driver's `SlotProvider` on Ray: one `Slot` actor for each slot."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError, RuntimeEnvSetupError

from elastic_fsdp.cluster.actors.actor_options import NODE_LABEL, actor_options, kill
from elastic_fsdp.cluster.actors.slot import Slot
from elastic_fsdp.cluster.interfaces import SlotCannotStart, SlotLocation, SlotLost, SlotOutOfMemory
from elastic_fsdp.cluster.messages import SnapshotId
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ObjectMissing, StorageError
from elastic_fsdp.training.reports import Saved

ANSWER_SECONDS = 2.0
_RECEIPT_TIMEOUT = 10.0
_STACK_TIMEOUT = 1.5


def drain_deadlines() -> dict[str, int] | None:
    """Each draining node's deadline in milliseconds since 1970, or 0. None where this Ray cannot tell."""
    try:
        # Private, because nothing public shows a drain outside a running Train worker. A test guards it.
        from ray._private.state import state

        return dict(state.get_draining_nodes())
    except (ImportError, AttributeError, TypeError):
        return None
    except RayError:
        return {}  # The next poll is half a second away.


class RaySlots:
    """`marker` is a file that the driver wrote into a local run directory, for the slots to look for."""

    def __init__(
        self,
        driver: str,
        config: Config,
        resources: Mapping[str, float],
        environment: dict[str, str],
        marker: str | None,
    ) -> None:
        self.driver_node = ray.get_runtime_context().get_node_id()
        self._driver = driver
        self._config = config
        self._environment = environment
        self._marker = marker
        self._actor_class: Any = ray.remote(Slot)
        custom = dict(resources)
        self._resources = {
            "num_cpus": custom.pop("CPU"),
            "num_gpus": custom.pop("GPU", 0),
            "memory": custom.pop("memory", None),
            "resources": custom,
        }
        self._actors: dict[int, Any] = {}
        self._pending_calls: dict[int, Any] = {}
        self._locations: dict[int, SlotLocation] = {}
        self._uploads: dict[Any, tuple[int, str]] = {}

    def request(self, slot: int, avoid: frozenset[str]) -> None:
        elsewhere = {NODE_LABEL: f"!in({','.join(sorted(avoid))})"} if avoid else {}
        options = self._resources | actor_options(self._driver, f"slot-{slot}")
        try:
            actor = self._actor_class.options(**options, label_selector=elsewhere | self._config.node_labels).remote()
        except RayError as error:
            raise SlotLost(str(error)) from None
        self._actors[slot] = actor
        self._pending_calls[slot] = actor.locate.remote(self._marker)

    def release(self, slot: int) -> None:
        del self._pending_calls[slot]
        self._locations.pop(slot, None)
        kill(self._actors.pop(slot))

    def poll(self) -> dict[int, SlotLocation | SlotLost]:
        done = _finished(self._pending_calls.values())
        return {slot: self._answer(slot) for slot, call in list(self._pending_calls.items()) if call in done}

    def _answer(self, slot: int) -> SlotLocation | SlotLost:
        try:
            answer = ray.get(self._pending_calls[slot])
        except OutOfMemoryError as error:
            return SlotOutOfMemory(str(error))
        except RayError as error:
            init_failed = isinstance(error, ActorDiedError) and error.actor_init_failed
            cannot_start = init_failed or isinstance(error, RuntimeEnvSetupError)
            return SlotCannotStart(str(error)) if cannot_start else SlotLost(str(error))
        self._pending_calls[slot] = self._actors[slot].wait.remote(ANSWER_SECONDS)
        return self._locations.setdefault(slot, answer)

    def drains(self) -> dict[str, float]:
        deadlines = drain_deadlines() or {}
        return {node: ms / 1000 - time.time() if ms else math.inf for node, ms in deadlines.items()}

    def handle(self, slot: int) -> Any:
        return self._actors[slot]

    def retain(self, keep: Collection[SnapshotId], decided: SnapshotId) -> None:
        for slot in self._locations:
            self._actors[slot].retain.remote(keep, decided)

    def receipts(self, snapshot: SnapshotId, slot_of_rank: Sequence[int]) -> list[bytes]:
        calls = [self._actors[slot].receipt.remote(snapshot, rank) for rank, slot in enumerate(slot_of_rank)]
        try:
            return ray.get(calls, timeout=_RECEIPT_TIMEOUT)
        except RayTaskError:
            raise ObjectMissing(f"a slot lacks its part of the snapshot of step {snapshot.step}") from None
        except RayError as error:
            raise SlotLost(str(error)) from None

    def upload(self, slot: int, snapshot: SnapshotId, rank: int, directory: str) -> None:
        call = self._actors[slot].upload.remote(snapshot, rank, f"{self._config.run}/{directory}", self._environment)
        self._uploads[call] = (rank, directory)

    def finished_uploads(self) -> Iterator[tuple[int, Saved]]:
        for call in _finished(self._uploads):
            rank, directory = self._uploads.pop(call)
            try:
                result = Saved(directory, ray.get(call))
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else None
                if not isinstance(cause, StorageError):
                    cause = SlotLost("a slot that held the snapshot was lost")
                result = Saved(directory, None, cause)
            yield rank, result

    def stack_of(self, slot: int, pid: int) -> str:
        try:
            return ray.get(self._actors[slot].stack_of.remote(pid, _STACK_TIMEOUT), timeout=_STACK_TIMEOUT + 0.5)
        except RayError:
            return ""


def _finished(calls: Iterable[Any]) -> set[Any]:
    pending = list(calls)
    return set(ray.wait(pending, num_returns=len(pending), timeout=0)[0]) if pending else set()
