"""The commands that address a run's present job, and no later one. They reach it through the run's log."""

import math
import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Driver
from elastic_fsdp.checkpoint.run.requests import (
    PROFILES,
    ProfileRequest,
    Request,
    SaveRequest,
    ScaleRequest,
    Terms,
    is_profile_of,
)
from elastic_fsdp.cli.common import open_log, read_status, say
from elastic_fsdp.errors import ConfigError, ElasticError
from elastic_fsdp.text import count

_POLL_SECONDS = 0.5
_MAX_WORKERS = 2**16  # The driver lists every size within its bounds.
T = TypeVar("T")


def stop(run: str, wait: float | None) -> None:
    """Ask the running job to save at its next step and exit. A job that starts later is not affected."""
    log = open_log(run)
    asked = log.request_stop()
    driver = log.state.driver
    if not asked or driver is None:
        say(_no_job(log))
        return
    say(f"asked the job on {driver.host} to save and stop")
    if driver.successor is not None:
        say(f"note: a job on {driver.successor} is taking over the run, and is not affected")
    if wait is None:
        return
    deadline = time.monotonic() + wait
    while log.is_held_by(driver.id):
        if time.monotonic() > deadline:
            raise ElasticError(f"the job has not stopped after {wait:g} s; it is still saving, or it is dead")
        time.sleep(_POLL_SECONDS)
        log.check()
    if log.state.driver is None or log.state.driver.id != driver.id or log.state.driver.outcome == "taken over":
        raise ElasticError("another job has taken over the run meanwhile; run this command again to stop that one")
    latest = f"the latest checkpoint is at step {log.latest.step}" if log.latest else "there is no checkpoint"
    say(f"the job has ended ({log.state.driver.outcome}); {latest}")


def save(run: str, wait: float | None) -> None:
    """Ask the running job to save at its next step, and to go on."""
    job = _find_job(run, "save")
    log = job.log
    job.ask(SaveRequest())
    known = set(log.state.entries)
    say(f"asked the job on {job.driver.host} to save")
    if wait is not None:
        commit = job.wait_for("checkpoint", lambda: [new for new in log.commits if new.directory not in known], wait)
        say(f"saved step {commit.step}: {log.storage.uri}/{commit.directory}")


def scale(run: str, workers: str) -> None:
    """Give the running job new bounds on its number of workers. A job that starts later has its own."""
    low, high = _parse_bounds(workers)
    job = _find_job(run, "scale")
    _refuse_impossible_bounds(low, high, job.terms)
    job.ask(ScaleRequest(workers=(low, high)))
    wanted = count(low, "worker") if low == high else f"{low} to {high} workers"
    say(f"asked the job on {job.driver.host} to use {wanted}; a later job goes by its own --workers")
    if job.terms.room is not None and high > job.terms.room:
        say(f"note: it is on no cluster that could grow, and has room for {count(job.terms.room, 'worker')}")


def profile(run: str, steps: int, rank: int, wait: float | None) -> None:
    """Ask the running job to write a torch profiler trace of a few steps into the run, under profiles/."""
    if steps < 1:
        raise ConfigError(f"--steps is {steps}; give 1 or more")
    if rank < 0:
        raise ConfigError(f"--rank is {rank}; ranks count from 0")
    job = _find_job(run, "profile")
    workers = job.workers or job.terms.room
    if workers and rank >= workers:
        raise ConfigError(f"--rank is {rank}, but the job has {count(workers, 'worker')}; give a rank below {workers}")
    storage = job.log.storage
    known = storage.list(PROFILES)
    job.ask(ProfileRequest(steps=steps, rank=rank))
    say(f"asked the job on {job.driver.host} to trace {count(steps, 'step')} of rank {rank}, into {PROFILES}")

    def new_traces() -> list[str]:
        return [name for name in storage.list(PROFILES) if name not in known and is_profile_of(rank, name)]

    if wait is not None:
        say(f"{storage.uri}/{job.wait_for('trace', new_traces, wait)}")


@dataclass(frozen=True)
class _Job:
    log: RunLog
    driver: Driver
    terms: Terms
    workers: int  # Those that were training when it was last heard.

    def ask(self, request: Request) -> None:
        if not self.log.request(self.driver.id, request):
            raise ElasticError(f"{self._fate()} before it could be asked")

    def wait_for(self, what: str, find: Callable[[], list[T]], seconds: float) -> T:
        deadline = time.monotonic() + seconds
        while not (found := find()):
            if not self.log.is_held_by(self.driver.id):
                raise ElasticError(f"{self._fate()} with no new {what}")
            if time.monotonic() > deadline:
                raise ElasticError(
                    f"there is no new {what} after {seconds:g} s. The request stands; `elastic-fsdp status "
                    f"{shlex.quote(self.log.storage.uri)}` shows what the job is doing"
                )
            time.sleep(_POLL_SECONDS)
            self.log.check()
        return found[-1]

    def _fate(self) -> str:
        newest = self.log.state.driver
        outcome = newest.outcome if newest and newest.id == self.driver.id else "taken over"
        return f"the job has ended ({outcome})"


def _find_job(run: str, kind: str) -> _Job:
    """The run's job, which must be alive and take requests of this kind."""
    log = open_log(run)
    driver = log.state.driver
    if driver is None or not log.state.driven:
        raise ElasticError(f"{_no_job(log)}; the training command resumes the run")
    status = read_status(log)
    if status.state == "dead":
        raise ElasticError(
            f"the job on {driver.host} is dead, or cannot reach the storage: it was last heard "
            f"{status.ago(status.heard_at)}. The training command resumes the run"
        )
    if status.state not in ("running", "waiting"):
        raise ElasticError(f"no job is running in {log.storage.uri} (the last one: {status.state})")
    terms = Terms.claimed_by(driver)
    if terms is None or kind not in terms.kinds:
        raise ElasticError(
            f"the job on {driver.host} runs a release of elastic-fsdp that has no `{kind}`; submit it again with "
            "this release, which lets it save first"
        )
    return _Job(log, driver, terms, status.workers)


def _no_job(log: RunLog) -> str:
    driver = log.state.driver
    return f"no job is running in {log.storage.uri}" + (f" (the last one: {driver.outcome})" if driver else "")


def _parse_bounds(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", text.strip())
    if not match:
        raise ConfigError(f"the bounds are {text!r}; give a number such as 4, or a range such as 2:8")
    low, high = int(match[1]), int(match[2] or match[1])
    if high < low:
        raise ConfigError(f"the bounds are {text}, but the minimum comes first; write {high}:{low}")
    if low < 1:
        raise ConfigError(f"the bounds are {text}, but a job needs at least 1 worker; `elastic-fsdp stop` ends it")
    if high > _MAX_WORKERS:
        raise ConfigError(f"the bounds are {text}; give at most {_MAX_WORKERS} workers")
    return low, high


def _refuse_impossible_bounds(low: int, high: int, terms: Terms) -> None:
    multiple = math.lcm(terms.worker_multiple, terms.shard_size or 1)
    sizes = [size for size in range(low, high + 1) if size % multiple == 0]
    if not sizes:
        steps = f"worker_multiple={terms.worker_multiple}"
        steps += f" and shard_size={terms.shard_size}" if terms.shard_size else ""
        raise ConfigError(
            f"no size from {low} to {high} workers is a multiple of the job's {steps}; include a multiple of {multiple}"
        )
    if terms.exact and terms.shard_size and sizes[-1] > terms.shard_size:
        raise ConfigError(
            f"the job has exact set, which cannot hold with more workers than its shard_size={terms.shard_size}; "
            "submit it again without one of the two"
        )
    if terms.room is not None and sizes[0] > terms.room:
        raise ConfigError(
            f"these bounds need {count(sizes[0], 'worker')}, but the job is on no cluster that could grow, and has "
            f"room for {terms.room}; submit it again with these --workers, and without --in-process"
        )
