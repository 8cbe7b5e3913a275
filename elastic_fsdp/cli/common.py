"""What the commands share."""

from elastic_fsdp.checkpoint.run.locate import open_run, open_storage
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.text import printable


def open_log(run: str) -> RunLog:

    return open_run(open_storage(run))


def say(line: str) -> None:
    """Print a line that holds stored text, which must not be able to drive the terminal."""
    print(printable(line), flush=True)
