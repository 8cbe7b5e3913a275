"""A driver in a process of its own, watched from outside."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from tests.support.cluster import ROOT

_NOISE = re.compile(r"\[c10d|\[Gloo|raylet|pid=|Traceback|Warning|WARNING|ERROR|\x1b\[|^\[[WEI]\d{4} ", re.MULTILINE)


def wait_for(condition, what, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return result


class Lines:
    """A JSON Lines file that other processes are appending to."""

    def __init__(self, path):
        self.path, self._records, self._offset = Path(path), [], 0
        self.path.touch()

    def read(self):
        with self.path.open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole) + len(newline)
        self._records += [json.loads(line) for line in whole.splitlines()]
        return self._records


class Job:
    """Runs `tests.support.workload` with these settings. Waits look only at events after the last `mark`."""

    def __init__(self, directory, address, recipe=None, environment=None, prelude=None, **config):
        Path(directory).mkdir(parents=True, exist_ok=True)
        self._events, self._log, self._mark = Lines(Path(directory, "events.jsonl")), Path(directory, "output.txt"), 0
        arguments = {"events": str(self._events.path), "recipe": recipe or {}, "prelude": prelude, "config": config}
        with self._log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.workload", json.dumps(arguments)],
                cwd=ROOT,
                env={**os.environ, "RAY_ADDRESS": address, **(environment or {})},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    @property
    def noise(self):
        """The lines of the output that come from Ray or torch."""
        return [line for line in self.output.splitlines() if _NOISE.search(line)]

    def mark(self):
        self._mark = len(self._events.read())

    def events(self, kind, *, ever=False, **data):
        events = self._events.read()[0 if ever else self._mark :]
        return [event for event in events if event["kind"] == kind and data.items() <= event.items()]

    def wait(self, kind, timeout=240, **data):
        return self.until(lambda: self.events(kind, **data), f"{kind} {data}", timeout)[0]

    def until(self, condition, what, timeout=240):
        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"the job ended before {what}:\n{self.output}"
            return result

        return wait_for(check, lambda: f"{what}:\n{self.output}", timeout)

    def wait_until_training(self, workers=None, timeout=240):
        """Wait for a generation to start and take a step, and return its resume event."""
        size = {"workers": workers} if workers else {}
        self.wait("step", timeout, first=True, **size)
        return self.events("resume", **size)[-1]

    @property
    def workers(self):
        """The `ready` event of the generation that started last, with its pids and nodes by rank."""
        return self.events("ready", ever=True, generation=self.events("resume", ever=True)[-1]["generation"])[0]

    def pid_on(self, node):
        return self.workers["pids"][self.workers["nodes"].index(node)]

    def wait_for_replicas(self):
        """Wait until a snapshot of the present generation would outlast a node."""
        resumed = self.events("resume", ever=True)[-1]["step"]
        self.until(
            lambda: any(event["step"] > resumed for event in self.events("snapshot", replicated=True)), "replicas"
        )

    def standby(self):
        """The `ready` event of a standby that is waiting, or None."""
        gone = {event["generation"] for kind in ("retire", "resume") for event in self.events(kind, ever=True)}
        standbys = {event["generation"] for event in self.events("boot", ever=True, standby=True)} - gone
        return next((event for event in self.events("ready", ever=True) if event["generation"] in standbys), None)

    def finish(self, timeout=240):
        wait_for(lambda: self.process.poll() is not None, lambda: f"the job to end:\n{self.output}", timeout)
        return self.process.returncode
