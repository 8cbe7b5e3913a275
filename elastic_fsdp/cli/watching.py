"""The commands that tell how a run stands and what has happened in it."""

import argparse
import json
import os
import time
from pathlib import Path

from elastic_fsdp.cli.common import open_log, say
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.observe.event_reader import read_history, read_summaries
from elastic_fsdp.observe.event_writer import json_safe
from elastic_fsdp.observe.report.page import render
from elastic_fsdp.observe.report.timeline import SPANS
from elastic_fsdp.observe.status import status_of


def status(arguments: argparse.Namespace) -> None:
    """Say whether the run is running, waiting, finished or dead, how far it is, and where its time went."""
    log = open_log(arguments.run)
    driver = log.state.driver
    now = time.time()  # Taken first, so that a slow read cannot make a living driver look dead.
    found = status_of(log, read_summaries(log.storage, driver.id if driver else None), now)
    if arguments.json:
        print(json.dumps(json_safe(found.as_json()), indent=2))
        return
    for line in found.lines():
        say(line)


def report(arguments: argparse.Namespace) -> None:
    """Write one HTML page with the run's curves, interruptions and goodput. It works offline."""
    output = Path(os.path.expanduser(arguments.output))
    if "://" in arguments.output or os.path.isdir(output) or not os.path.isdir(output.parent):
        raise ConfigError(
            f"--output is {arguments.output!r}; give a file in an existing directory, such as report.html"
        )
    log = open_log(arguments.run)
    now = time.time()
    history = read_history(log.storage, SPANS)
    page = render(status_of(log, history.summaries, now), history)
    try:
        output.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}; give another --output") from None
    for name in history.damaged:
        say(f"note: {name} is damaged; the report has what could be read of it")
    say(f"wrote {output}")
