"""The commands that tell how a run stands and what has happened in it."""

import argparse
import json
import os
import time
from dataclasses import replace
from pathlib import Path

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli.common import open_log, say
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.observe.event_reader import read_history, read_summaries
from elastic_fsdp.observe.event_writer import json_safe
from elastic_fsdp.observe.report.page import render
from elastic_fsdp.observe.report.timeline import SPANS
from elastic_fsdp.observe.status import Logged, status_of


def status(arguments: argparse.Namespace) -> None:
    """Say whether the run is running, waiting, finished or dead, how far it is, and where its time went."""
    log = open_log(arguments.run)
    logged = _logged(log)
    now = time.time()  # Taken first, so that a slow read cannot make a living driver look dead.
    found = status_of(logged, read_summaries(log.storage, logged.driver), now)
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
    logged = _logged(log)
    now = time.time()
    history = read_history(log.storage, SPANS)
    page = render(status_of(logged, history.summaries, now), history)
    try:
        output.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}; give another --output") from None
    for name in history.damaged:
        say(f"note: {name} is damaged; the report has what could be read of it")
    say(f"wrote {output}")


def _logged(log: RunLog) -> Logged:

    logged = Logged(log.storage.uri, ever_committed=log.state.ever_committed)
    if driver := log.state.driver:
        steps = driver.settings.get("steps")
        logged = replace(
            logged,
            driver=driver.id,
            host=driver.host,
            claimed_at=driver.time,
            outcome=driver.outcome,
            stop_requested=driver.stop_requested,
            steps=steps if isinstance(steps, int) else 0,
        )
    if latest := log.latest:
        loss = latest.metrics.get("loss")
        logged = replace(logged, checkpoint_step=latest.step, checkpoint_at=latest.time, checkpoint_loss=loss)
    return logged
