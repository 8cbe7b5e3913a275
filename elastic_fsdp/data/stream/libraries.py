"""What is known of `datasets` and WebDataset. Neither is imported unless the user has.

`datasets` shows nothing public of how a stream is split or shuffled, so this reads `_distributed` and `_ex_iterable`.
"""

import atexit
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_quiet_at = 0.0


def can_split(iterable: Any) -> bool:
    return _is(iterable, "datasets", "IterableDataset") and iterable._distributed is None


def split(dataset: Any, lane: int, lanes: int) -> Any:
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, lane, lanes)


def forgets_buffer(iterable: Any) -> bool:
    """Whether its `state_dict` leaves out samples that it holds. In a rare source, the loss would show too late."""
    stages = _stages(iterable._ex_iterable) if _is(iterable, "datasets", "IterableDataset") else ()
    return any(getattr(stage, "buffer_size", 1) > 1 for stage in stages)


def shards_read_by_all(iterable: Any) -> int | None:
    """The number of shards, if each lane reads them all and drops the other lanes' samples."""
    if not _is(iterable, "datasets", "IterableDataset") or iterable._distributed is None:
        return None
    parts, shards = iterable._distributed.world_size, iterable._ex_iterable.num_shards
    strategy = getattr(iterable._distributed, "strategy", "auto")
    return shards if parts > 1 and strategy != "shards" and (shards % parts or strategy != "auto") else None


def count_shards(iterable: Any) -> int | None:
    if _is(iterable, "datasets", "IterableDataset"):
        return iterable.num_shards
    if _is(iterable, "webdataset", "DataPipeline") and hasattr(iterable.stage(0), "urls"):
        return len(iterable.stage(0).urls)
    return None


def draws_shards_by_clock(iterable: Any) -> bool:
    """Reading it twice may not show that, since both times may begin with the same long shard."""
    first = iterable.stage(0) if _is(iterable, "webdataset", "DataPipeline") else None
    return first is not None and _is(first, "webdataset", "ResampledShards") and not first.deterministic


@contextmanager
def pause_at_exit() -> Iterator[None]:
    """Put off a pause of `datasets` until the process ends, since many lanes' pauses would look like a hang.

    It sleeps for 5 s after each shuffled Parquet stream, as Python aborts if it ends while Arrow still reads ahead.
    """
    global _quiet_at
    config: Any = sys.modules.get("datasets.config")
    if pause := getattr(config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0):
        config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    try:
        yield
    finally:
        if pause:
            config.SLEEP_TIME_ON_THREADS_SHUTDOWN = pause
            _quiet_at = time.monotonic() + pause


@atexit.register
def _pause() -> None:
    time.sleep(max(_quiet_at - time.monotonic(), 0))


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for source in [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ()):
        yield from _stages(source)


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
