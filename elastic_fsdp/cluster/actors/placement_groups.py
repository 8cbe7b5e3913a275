"""Removing the placement groups of Ray Train's groups, which a killed controller leaves behind.

One that stayed would keep the autoscaler off its node. Ray Train gives them no name and tells nobody of them, so they
are known by the odd few bytes of memory that they reserve.
"""

import queue
import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress

import ray
import ray.util
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

_SECOND_LOOK = 5.0  # A controller that is being killed may still make its group.


def token_memory(driver: str, group: int) -> int:
    """The bytes that each worker of a group reserves."""
    return 1024 + (zlib.crc32(driver.encode()) + group) % 2**22


class PlacementCleaner:
    def __init__(self, driver: str) -> None:
        self._driver = driver
        self._ended: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="placement-groups", daemon=True)
        self._thread.start()

    def remove(self, groups: Iterable[int]) -> None:
        for group in groups:
            self._ended.put(group)

    def close(self) -> None:
        self._ended.put(None)
        self._thread.join()

    def _work(self) -> None:
        earlier: set[int | None] = set()
        while None not in earlier:
            ended = set()
            with suppress(queue.Empty):
                ended.add(self._ended.get(timeout=_SECOND_LOOK if earlier else None))
                while True:
                    ended.add(self._ended.get_nowait())
            with suppress(RayError, TimeoutError):
                self._sweep({token_memory(self._driver, group) for group in earlier | ended if group is not None})
            earlier = ended

    def _sweep(self, tokens: set[int]) -> None:
        for id_, found in ray.util.placement_group_table().items() if tokens else ():
            if found["state"] != "REMOVED" and _token_of(found["bundles"][0]) in tokens:
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id_)))


def _token_of(bundle: dict[str, float]) -> float | None:
    return bundle["memory"] if {name for name, amount in bundle.items() if amount} == {"memory"} else None
