"""Reaching a driver's slots by their numbers, and fetching bytes from them. It imports no torch."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from elastic_fsdp.cluster.interfaces import SlotLost

NAMESPACE = "elastic_fsdp"
PIECE = 4 * 2**20
IN_FLIGHT = 6
# For a slot. A piece then travels in the reply itself, and not through the object stores and the raylets of two nodes.
DIRECT_REPLIES = {"RAY_max_direct_call_object_size": str(PIECE + 2**16)}
TIMEOUT = 30.0


def slot_name(driver: str, slot: int) -> str:
    return f"{driver}/slot-{slot}"


class Peers:
    """Handles are looked up when they are first needed, so that no order has to carry those of all slots."""

    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._handles: dict[int, Any] = {}

    def __getitem__(self, slot: int) -> Any:
        if slot not in self._handles:
            try:
                self._handles[slot] = ray.get_actor(slot_name(self._driver, slot), NAMESPACE)
            except ValueError:
                raise SlotLost(f"slot {slot} has gone") from None
        return self._handles[slot]

    def call(self, slot: int, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(self[slot], method).remote(*arguments), timeout=TIMEOUT)
        except RayError:
            self._handles.pop(slot, None)
            raise


def fetch(request: Callable[[int, int], Any], out: memoryview, in_flight: int = IN_FLIGHT) -> None:
    """Fill `out`, piece by piece. `request` makes the remote call for the bytes between two places in it."""
    target = np.frombuffer(out, np.uint8)
    calls: deque[tuple[int, Any]] = deque()

    def receive() -> None:
        start, call = calls.popleft()
        target[start : start + PIECE] = ray.get(call, timeout=TIMEOUT)

    for start in range(0, len(out), PIECE):
        if len(calls) == in_flight:
            receive()
        calls.append((start, request(start, min(start + PIECE, len(out)))))
    while calls:
        receive()
