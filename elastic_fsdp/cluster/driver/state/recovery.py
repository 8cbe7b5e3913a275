"""Where the training's state is safe, in snapshots and checkpoints, and what a new generation starts from."""

import shlex
from collections.abc import Collection, Sequence

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.members.generation import Generation
from elastic_fsdp.cluster.driver.members.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.state.committer import Committer
from elastic_fsdp.cluster.driver.state.saves import Saves
from elastic_fsdp.cluster.driver.state.snapshot_tracker import Progress, Snapshot, SnapshotTracker
from elastic_fsdp.cluster.messages import Copied, Restored, SnapshotId
from elastic_fsdp.cluster.policy.rollback import BadSteps, Rollback
from elastic_fsdp.cluster.policy.view import Phase
from elastic_fsdp.config import Config
from elastic_fsdp.errors import CheckpointDamaged, FrozenDamaged
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import count
from elastic_fsdp.training.control import Permit
from elastic_fsdp.training.reports import Snapshotted

_RETRY_SECONDS = 600.0


class Recovery:
    def __init__(self, config: Config, pool: SlotPool, committer: Committer, bus: EventBus, now: float) -> None:
        self.snapshots = SnapshotTracker(pool, enabled=config.snapshot_every != 0)
        self.bad_steps = BadSteps(config.max_loss_spike, committer.left_out)
        self.saves = Saves(config, pool, committer, self.snapshots, self.bad_steps, lambda: self.latest, bus, now)
        self._config = config
        self._committer = committer
        self.describe_data = committer.describe_data
        self._bus = bus
        self._rollback: Rollback | None = None
        self._passed_over: set[str] = set()
        self._begins_again = False  # A rollback has gone back to before the first checkpoint.
        self._restoring: Snapshot | None = None
        self._unannounced: Snapshot | None = None
        self._next_try = now + _RETRY_SECONDS  # Of snapshots, once memory has been too short for them.
        self._warned = False

    @property
    def commits(self) -> list[Commit]:
        """The usable checkpoints, oldest first. The log may not yet show that others are damaged or rolled back."""
        return [commit for commit in self._committer.commits if commit.directory not in self._passed_over]

    @property
    def latest(self) -> Commit | None:
        return next((c for c in reversed(self._committer.commits) if c.directory not in self._passed_over), None)

    @property
    def committed(self) -> Progress:
        return Progress.of(self.latest, self._config)

    @property
    def unsaved(self) -> Snapshot | None:
        """The newest snapshot, if it is ahead of every checkpoint."""
        snapshot = self.snapshots.newest
        return snapshot if snapshot and snapshot.progress > self.committed else None

    @property
    def safe(self) -> Progress:
        """No generation starts while this is final, so a final state is never trained on."""
        unsaved = self.unsaved
        return unsaved.progress if unsaved else self.committed

    @property
    def skip(self) -> list[tuple[int, int]]:
        """The part of the sample stream that each rollback has left out."""
        return sorted((each.start, each.stop) for each in self.bad_steps.rollbacks)

    @property
    def can_restore(self) -> bool:
        """False while parts are moved off leaving slots, and while a commit lands that a start or rollback must see."""
        snapshot, attempt = self.unsaved, self.saves.tracker.attempt
        if self._rollback or (snapshot and snapshot.copying and self.snapshots.stranded(snapshot)):
            return False
        if attempt is None or attempt.uploading or attempt.awaits_retry:
            return True
        return attempt.snapshot.progress <= self.safe

    @property
    def finished(self) -> bool:
        """The final state is committed, and `poll` has said so."""
        attempt = self.saves.tracker.attempt
        landing = attempt is not None and attempt.committing is not None and not attempt.awaits_retry
        return self.committed.final and not landing

    @property
    def can_hand_over(self) -> bool:
        """False while failing saves leave no room for the state."""
        return not (self.saves.failures and self.saves.busy) or self.snapshots.has_room(urgent=False)

    @property
    def _pinned(self) -> list[Snapshot]:
        attempt = self.saves.tracker.attempt
        pinned = [*self.saves.wanted, self._restoring, attempt.snapshot if attempt else None]
        return [each for each in dict.fromkeys(pinned) if each]

    def needed_replicas(self) -> Sequence[Collection[int]]:
        """Sets of slots of which one each must stay."""
        needed = [each for each in self.snapshots.held if each in self._pinned or each is self.unsaved]
        attempt = self.saves.tracker.attempt
        uploaders = [[slot] for slot in attempt.uploading.values()] if attempt else []
        return [*(holders for each in needed for holders in each.replicas), *uploaders, *self.snapshots.busy_slots()]

    def permit(self, generation: Generation) -> Permit:
        decided = self.snapshots.decided
        room = self.snapshots.has_room(urgent=generation.halting_urgently)
        after = decided.step if decided.generation == generation.id else None
        snapshots = self.snapshots
        return Permit(after, room, self.saves.busy, snapshots.enabled, snapshots.copying, generation.save_ordered)

    def source(self) -> Snapshot | Commit | None:
        """The newest snapshot, else the newest checkpoint not known to be damaged, else nothing."""
        snapshot = self.snapshots.newest
        if snapshot and snapshot.progress >= self.committed:
            self._restoring = snapshot
            return snapshot
        latest = self.latest
        if latest is None and self._committer.ever_committed and not self._begins_again:
            raise CheckpointDamaged(
                f"{self._config.run} has no good checkpoint left, and will not start again from step 0 by itself; "
                f"`elastic-fsdp verify {shlex.quote(self._config.run)}` lists the damage"
            )
        self._protect(latest)
        return latest

    def restored(self, generation: Generation, report: Restored) -> None:
        self._restoring = None
        self.snapshots.recount(generation.slots)
        if isinstance(generation.source, Snapshot):
            self.bad_steps.go_back_to(report.step)
        else:
            self.bad_steps.load(report.history)

    def stepped(self) -> None:
        """Protect only a checkpoint that a rollback may need, now that the restore is over."""
        self._protect(None)

    def roll_back(self, rollback: Rollback) -> None:
        """Go back to before the bad steps, once no save is in flight. End the running generation first."""
        self.saves.abandon()
        self.saves.tracker.cancel(from_step=rollback.left_out.step)
        self.snapshots.drop(self.snapshots.held)
        self._rollback = None if rollback.one_too_many else rollback

    def unreadable(self, source: Snapshot | Commit, damage: CheckpointDamaged) -> None:
        reason = str(damage)
        if isinstance(source, Snapshot):
            self._bus.warn(f"the snapshot of step {source.id.step} cannot be read, so an older state is used: {reason}")
            self.snapshots.drop([source])
            return
        sharing = [commit for commit in self.commits if commit.frozen == source.frozen and commit != source]
        for commit in (source, *sharing) if isinstance(damage, FrozenDamaged) else (source,):
            self._committer.mark_damaged(commit, reason)
            self._bus.warn(f"the checkpoint of step {commit.step} is damaged, and is kept for inspection: {reason}")
            self._passed_over.add(commit.directory)

    def snapshotted(self, generation: Generation, rank: int, part: Snapshotted, *, ending: bool) -> None:
        self._note_room(part.no_room)
        id_ = SnapshotId(generation.id, part.step, part.final)
        snapshot = self.snapshots.record(id_, generation.rank_at, rank, part)
        if snapshot is None:
            return
        if generation.source and part.step == generation.first_step:  # These ranks did not make that step.
            snapshot.metrics = generation.source.metrics | snapshot.metrics
        halting = generation.took_last_snapshot = part.last
        if part.save or (halting and (ending or not self.snapshots.enabled)):
            generation.save_ordered = False
            self.saves.want(snapshot)
        self.snapshots.tidy(self._pinned, self.committed, training=not halting)
        # Replicas would lengthen a pause, and the next generation's first snapshot gets them.
        if generation.phase is not Phase.HALTING and not halting:
            self.snapshots.replicate(snapshot, self._pinned)
        self._unannounced = snapshot
        self._announce()

    def copied(self, slot: int, report: Copied) -> None:
        self._note_room(report.no_room)
        if self.snapshots.copied(slot, report):
            self._announce()

    def generation_ended(self, generation: Generation) -> None:
        self._restoring = None
        self.snapshots.give_up_to(SnapshotId(generation.id, self._config.steps, final=True))

    def poll(self, now: float, generation: Generation | None, *, ending: bool) -> bool:
        """Move saves and snapshots on. True if the running generation must go back for a step that is to be kept."""
        unsaved = self.unsaved
        stuck = generation is None and unsaved and not ending and not self.snapshots.rescue(unsaved)
        if unsaved and stuck and self.saves.can_begin(now):
            self.saves.want(unsaved, afterwards=True)
        if lost := self.saves.poll(now, ending=ending):
            self._bus.warn(f"step {lost.id.step} is one to keep, but was lost before it was saved, so it is redone")
            self.snapshots.drop([each for each in self.snapshots.held if each.id.step >= lost.id.step])
        if self.latest:
            self._begins_again = False
        if self._rollback and not self.saves.busy:
            self._rewind(self._rollback)
        training = generation is not None and generation.restored and not generation.took_last_snapshot
        if generation and training and generation.halting_urgently:
            self.snapshots.make_way(self._pinned)
        self._try_snapshots_again(now)
        self.snapshots.tidy(self._pinned, self.committed, training=training)
        return lost is not None and generation is not None and generation.step >= lost.id.step

    def _note_room(self, problem: str | None) -> None:
        if problem and self.snapshots.enabled:
            self.snapshots.enabled = False
            if not self._warned:
                self._warned = True
                self._bus.warn(
                    f"snapshots do not fit in memory ({problem}), so recovery goes through storage until they do; "
                    "a shorter checkpoint_every limits what a crash can cost"
                )

    def _try_snapshots_again(self, now: float) -> None:
        """Memory may have been short only for a while, as when spares build their models."""
        if self.snapshots.enabled or self._config.snapshot_every == 0:
            self._next_try = now + _RETRY_SECONDS
        elif now >= self._next_try and not self.saves.busy:
            self.snapshots.enabled = True
            self._next_try = now + _RETRY_SECONDS

    def _announce(self) -> None:
        snapshot = self._unannounced
        if snapshot and not snapshot.copying:
            self._unannounced = None
            if self.snapshots.enabled and snapshot in self.snapshots.held:
                self._bus.emit(
                    "snapshot", step=snapshot.id.step, blocked=snapshot.blocked, replicated=snapshot.replicated
                )

    def _protect(self, restoring: Commit | None) -> None:
        first_suspect = self.bad_steps.first_suspect
        target = self._newest_before(first_suspect) if first_suspect else None
        self._committer.protected = [commit for commit in (restoring, target) if commit]

    def _newest_before(self, step: int) -> Commit | None:
        """The newest checkpoint before `step`, or None for the run's start where it never had one.

        Where neither can be had it is the oldest, which no bad update has reached either.
        """
        earlier = [commit for commit in self.commits if commit.step < step]
        if earlier:
            return earlier[-1]
        return None if self._committer.could_begin_again_before(step) else next(iter(self.commits), None)

    def _rewind(self, rollback: Rollback) -> None:
        left_out = rollback.left_out
        target = self._newest_before(left_out.step)
        later = [commit for commit in self.commits if target is None or commit.step > target.step]
        self._passed_over.update(commit.directory for commit in later)
        if target is None and (later or not self._committer.ever_committed):
            self._begins_again = True
        self._committer.roll_back(left_out, target.step if target else -1)
        self._rollback = None
        self.saves.soon = "a checkpoint must record what the rollback left out"
        step = self.committed.step
        start, stop = left_out.start, left_out.stop
        message = f"rolling back to step {step} and leaving out {count(stop - start, 'sample')}: {rollback.reason}"
        self._bus.emit("rollback", message, step=step, bad_step=left_out.step, offsets=(start, stop))
