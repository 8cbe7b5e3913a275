"""Where the training's state is safe, in snapshots and checkpoints, and what a new generation starts from."""

import math
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace

from ray.exceptions import RayError, RayTaskError

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.committer import Committer
from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.driver.save_tracker import HOLDER_LOST, Attempt, Outcome, Saves
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.snapshot_tracker import Snapshot, Snapshots, describe
from elastic_fsdp.cluster.messages import FromSnapshot, Holders, SnapshotId, Snapshotted
from elastic_fsdp.cluster.policy.rollback import Rollback
from elastic_fsdp.config import Config
from elastic_fsdp.errors import CheckpointDamaged, StorageError
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import count, duration, size

LAST_SAVE_TIMEOUT = 900.0
"""Seconds for which a save that the job cannot end without is tried again through an outage."""
_LAST_SAVE_TRIES = 3


class NotNow(Exception):
    """A holder of the snapshot has just been lost, and the pool is about to notice."""


class Recovery:
    def __init__(self, config: Config, pool: SlotPool, committer: Committer, bus: EventBus, now: float) -> None:
        self.snapshots, self.saves = Snapshots(), Saves(committer)
        self.save_soon = False
        self.skip: list[tuple[int, int]] = []
        """The part of the sample stream that each rollback has left out."""
        self._rollback: Rollback | None = None
        self._config, self._pool, self._committer, self._bus = config, pool, committer, bus
        self._passed_over: set[str] = set()
        self._last_save, self._save_seconds = now, 0.0
        self._failures, self._retry_at = 0, 0.0
        self._last_save_failures: list[float] = []

    @property
    def latest(self) -> Commit | None:
        return next((c for c in reversed(self._committer.commits) if c.directory not in self._passed_over), None)

    @property
    def committed_step(self) -> int:
        return latest.step if (latest := self.latest) else 0

    @property
    def unsaved(self) -> Snapshot | None:
        """The snapshot, if it is ahead of every checkpoint."""
        snapshot = self.snapshots.confirmed
        return snapshot if snapshot and snapshot.id.step > self.committed_step else None

    @property
    def can_restore(self) -> bool:
        """False while a commit is landing that is newer than anything else, or that a rollback must see."""
        if self._rollback:
            return False
        best = self.unsaved.id.step if self.unsaved else self.committed_step
        return not any(len(a.reports) == a.world and a.step > best for a in self.saves.attempts.values())

    @property
    def finished(self) -> bool:
        """The last step is committed, and `poll` has said so."""
        landing = any(attempt.committing for attempt in self.saves.attempts.values())
        return self.committed_step >= self._config.steps and not landing

    def can_hand_over(self, generation: Generation) -> bool:
        """Without snapshots, halting while saves fail would leave nobody training."""
        return (self._config.snapshot_every != 0 and generation.snapshots_fit) or not self._failures

    def can_save(self, now: float) -> bool:
        return now >= self._retry_at

    def save_due(self, now: float) -> bool:
        interval = self._config.checkpoint_seconds or math.inf
        return not self.saves.attempts and self.can_save(now) and (self.save_soon or now - self._last_save >= interval)

    def save_seconds(self, now: float) -> float:
        """How long a save takes, as far as is known."""
        return max([self._save_seconds, *(now - attempt.began for attempt in self.saves.attempts.values())])

    def secured(self, step: int) -> bool:
        """Whether the state at `step` would outlast its workers and every departing node."""
        snapshot = self.snapshots.confirmed
        in_snapshot = snapshot and snapshot.id.step >= step and snapshot.within(self._pool.staying)
        return self.committed_step >= step or bool(in_snapshot)

    def needed_holders(self, restoring: bool) -> Holders:
        snapshot = self.snapshots.confirmed if restoring else self.unsaved
        return snapshot.holders if snapshot else ()

    def source(self) -> FromSnapshot | Commit | None:
        """The newest whole snapshot, else the newest checkpoint not known to be damaged, else nothing."""
        snapshot = self.snapshots.confirmed
        if snapshot and snapshot.id.step >= self.committed_step:
            try:
                return describe(snapshot, self._pool.handles())
            except RayTaskError:
                self.snapshots.drop(self._pool.handles())
            except RayError:
                raise NotNow from None
        latest = self.latest
        if latest is None and self._committer.ever_committed:
            raise CheckpointDamaged(
                f"{self._config.run} has no good checkpoint left, and will not start again from step 0 by itself; "
                f"`elastic-fsdp verify {shlex.quote(self._config.run)}` lists the damage"
            )
        self._committer.protected = [latest] if latest else []
        return latest

    def stepped(self, first_suspect: int | None) -> None:
        """The restore is over, so only a checkpoint that a rollback may need stays protected."""
        target = self._before(first_suspect) if first_suspect else None
        self._committer.protected = [target] if target else []

    def roll_back(self, rollback: Rollback) -> None:
        """Call this once the running generation has been ended."""
        self.snapshots.drop(self._pool.handles())
        self.skip.append(rollback.offsets)
        self._rollback = rollback

    def unreadable(self, source: FromSnapshot | Commit, reason: str) -> None:
        if isinstance(source, FromSnapshot):
            self._bus.warn(f"the snapshot of step {source.id.step} cannot be read, so storage is used: {reason}")
            self.snapshots.drop(self._pool.handles())
            return
        self._bus.warn(f"the checkpoint of step {source.step} is damaged, and is kept for inspection: {reason}")
        self._passed_over.add(source.directory)
        self._committer.mark_damaged(source, reason)

    def snapshotted(self, generation: Generation, rank: int, part: Snapshotted) -> None:
        if part.no_room and generation.snapshots_fit:
            generation.snapshots_fit = False
            self._bus.warn(
                f"snapshots do not fit in memory ({part.no_room}), so recovery and resizing go through storage; "
                "a shorter checkpoint_every limits what a crash can cost"
            )
        if not generation.snapshots_fit:
            part = replace(part, holders=())  # some ranks have stopped, so it could never be whole
        assert generation.turn is not None
        if self.snapshots.record(generation.turn, generation.size, rank, part, self._pool.handles()):
            assert self.snapshots.confirmed
            self._bus.emit("snapshot", step=part.step, blocked=self.snapshots.confirmed.blocked)

    def rescue(self, environment: dict[str, str], now: float) -> None:
        assert self.unsaved
        # A slot on a departing node is released as soon as others hold what it does, so it does not upload.
        snapshot = self.unsaved.within(self._pool.staying) or self.unsaved
        self.saves.rescue(snapshot, self._pool.handles(), self._config.run, environment, now)

    def generation_ended(self, generation: Generation) -> None:
        if self.saves.abandon(generation.id):
            self.save_soon = True
        if generation.turn is not None:
            self.snapshots.decide(SnapshotId(generation.turn, self._config.steps), self._pool.handles())

    def poll(self, now: float, *, ending: bool) -> Iterator[Attempt]:
        """Report on the saves that have ended, and yield them."""
        for outcome in self.saves.poll(self.committed_step):
            if outcome.error:
                self._failed(outcome, now, ending)
            elif outcome.commit:
                self._committed(outcome.attempt, outcome.commit, now)
            yield outcome.attempt
        if self._rollback and not self.saves.attempts:
            self._rewind(self._rollback)

    def _before(self, step: int) -> Commit | None:
        """The newest checkpoint before `step`. Failing that the oldest, which no bad update has reached either."""
        commits = [commit for commit in self._committer.commits if commit.directory not in self._passed_over]
        return next((commit for commit in reversed(commits) if commit.step < step), next(iter(commits), None))

    def _rewind(self, rollback: Rollback) -> None:
        target = self._before(rollback.step)
        if target and target != self.latest:
            self._passed_over |= {commit.directory for commit in self._committer.commits if commit.step > target.step}
            self._committer.rewind(target)
        self._rollback, self.save_soon = None, True  # the next checkpoint records what is left out
        step, (start, stop) = self.committed_step, rollback.offsets
        message = f"rolling back to step {step} and leaving out {count(stop - start, 'sample')}: {rollback.reason}"
        self._bus.emit("rollback", message, step=step, bad_step=rollback.step, offsets=rollback.offsets)

    def _committed(self, attempt: Attempt, commit: Commit, now: float) -> None:
        self._last_save, self._save_seconds = attempt.began, now - attempt.began
        self.save_soon, self._failures, self._last_save_failures = False, 0, []
        origin = "the snapshot" if attempt.generation is None else count(attempt.world, "worker")
        self._bus.emit(
            "checkpoint",
            f"saved step {commit.step} from {origin}: {size(commit.nbytes)} in {duration(self._save_seconds)}",
            step=commit.step,
            directory=commit.directory,
            workers=attempt.world,
            bytes=commit.nbytes,
            seconds=self._save_seconds,
            blocked=attempt.blocked,
        )
        if self.snapshots.confirmed and self.snapshots.confirmed.id.step < commit.step:
            self.snapshots.drop(self._pool.handles())

    def _failed(self, outcome: Outcome, now: float, ending: bool) -> None:
        latest = self.latest
        age = f"the last checkpoint, step {latest.step}, is {duration(time.time() - latest.time)} old" if latest else ""
        problem = f"could not save step {outcome.attempt.step}: {outcome.error}; {age or 'there is no checkpoint yet'}"
        self.save_soon, self._failures = True, self._failures + 1
        self._retry_at = now + min(2.0 ** (self._failures - 2), 60.0)
        if ending:
            tries = self._last_save_failures = [*self._last_save_failures, now]
            self._retry_at = now + min(len(tries) - 1, 10.0)
            if now - tries[0] > LAST_SAVE_TIMEOUT or (len(tries) >= _LAST_SAVE_TRIES and not outcome.retryable):
                raise StorageError(problem)
        # A lost node first shows as a failed collective, so a save may begin with it. The copies go next.
        if not (outcome.error == HOLDER_LOST and self.unsaved and self._failures == 1):
            self._bus.warn(problem)
