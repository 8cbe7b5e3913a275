"""What the commands share."""

import time

from elastic_fsdp.checkpoint.run.locate import open_run, open_storage
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.observe.event_reader import read_summaries
from elastic_fsdp.observe.status import Status
from elastic_fsdp.text import printable


def open_log(run: str) -> RunLog:
    return open_run(open_storage(run))


def read_status(log: RunLog) -> Status:
    driver = log.state.driver
    now = time.time()  # Taken first, so that a slow read cannot make a living driver look dead.
    return Status(log, read_summaries(log.storage, driver.id if driver else None), now)


def say(line: str) -> None:
    """Print a line that holds stored text, which must not be able to drive the terminal."""
    print(printable(line), flush=True)
