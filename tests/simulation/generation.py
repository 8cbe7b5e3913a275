"""The ranks of one generation, which move in step.

They follow `worker/life.py`, `training/loop.py` and `training/saver.py`, and take their decisions from the real
`plan_after_step`. Each has its own delay to the driver, and so its own idea of the orders.
"""

from dataclasses import replace

from elastic_fsdp.cluster import messages
from elastic_fsdp.errors import CheckpointDamaged, StorageUnavailable
from elastic_fsdp.training import reports
from elastic_fsdp.training.save_policy import agree, cast_votes, is_due, plan_after_step
from tests.simulation.state import FETCH_TIMEOUT, Part, eval_loss, shard, shard_name
from tests.simulation.storage import RUN
from tests.simulation.timeline import Process

SNAPSHOT_SECONDS = 5.0


class Generation:
    def __init__(self, provider, join):
        self.provider = provider
        self.world = provider.world
        self.config = provider.config
        self.id = join.generation
        self.loop_end = self.world.loop_ends[self.config.steps]
        self.size = join.world
        self.source = join.source
        self.ranks = [None] * join.world  # None stays where the worker had died before it was given the rank.
        self.slots = []
        self.groups = set()
        self.halted = self.broken = self.ended = self.stepped = self.urged = False
        self.activity = ("boot", self.world.now)
        self.step = self.last_save = 0
        self.last_snapshot = None
        self.steps_without_snapshot = 0
        self._holders = {}
        self._handing_back = 0
        self._save_began = self._next_snapshot = self.world.now
        self._waking = False
        self._process = Process(self.world.timeline, self._live())

    @property
    def training(self):
        return not (self.halted or self.broken or self.ended) and all(rank and not rank.dead for rank in self.ranks)

    @property
    def healthy(self):
        return not self.broken and all(rank and rank.responsive and not rank.hung for rank in self.ranks)

    def expect(self, slot, worker, join):
        self.ranks[join.rank] = worker
        self.slots.append(slot)
        if worker:
            self.groups.add(worker.group)
        if isinstance(join.source, messages.FromSnapshot):
            self._holders |= join.source.holders

    def end(self):
        """The driver has given its first order to that effect."""
        if not self.ended:
            self.ended = True
            self.world.invariants.ending(self)

    def wake(self):
        if not self._waking:
            self._waking = True
            self.world.timeline.after(0, self._wake)

    def lose_a_rank(self):
        """The others' collective fails at once, or else they wait in it."""
        if not self.broken:
            self.broken = self._process.done = True
            if not self.halted and self.world.random.random() < 0.6:
                self._report(messages.Failed("collective", "Connection closed by peer", ""))

    def _wake(self):
        self._waking = False
        self._process.wake()

    def _enter(self, activity):
        self.activity = (activity, self.world.now)

    def _collective(self, seconds):
        yield seconds * self.world.random.uniform(0.9, 1.1)
        yield lambda: self.healthy

    def _report(self, failure):
        for rank in self.ranks:
            if rank and rank.generation is self and not rank.control.ended:
                rank.send(failure)

    def _fail(self, kind, summary, error=None):
        self.broken = True
        self._report(messages.Failed(kind, summary, "", error))
        self._enter("idle")

    def _live(self):
        world = self.world
        yield lambda: all(rank and rank.generation is self for rank in self.ranks)
        nodes = {rank.node for rank in self.ranks}
        if len(nodes) > 1 and any(node.cut_off for node in nodes):
            yield 10.0
            world.invariants.faults_since_progress += 1
            self._fail("collective", "Connection refused")
            return
        yield from self._collective(0.2 + world.script.factory_seconds * any(not r.has_model for r in self.ranks))
        self.ranks[0].send(messages.Built(world.script.factory_seconds))
        self._enter("restore")
        world.reach("restore")
        yield from self._collective(2.0)
        yield from self._restore()
        if not self.broken:
            self.ranks[0].send(messages.Restored(self.step))
            yield from self._train()
            yield lambda: not self._handing_back
            self.halted = True
            self._enter("idle")
            for rank in self.ranks:
                rank.send(reports.Halted(self.step))

    def _restore(self):
        source, store = self.source, self.world.store
        if source is None:
            claimed, shards = 0, [shard(0)]
        elif isinstance(source, messages.FromSnapshot):
            claimed = source.id.step
            deadline = self.world.now + FETCH_TIMEOUT
            while None in (shards := list(map(self._read_part, range(len(self._holders))))):
                if self.world.now >= deadline or not any(node.silent for node in self.world.nodes):
                    break
                yield 1.0
        else:
            yield from store.outlast_outage()
            if store.down:
                self._fail("exception", "no storage", StorageUnavailable("the storage did not answer"))
                return
            claimed = source.step
            shards = [store.read(f"{RUN}/{source.directory}/{shard_name(rank)}") for rank in range(source.world_size)]
        if None in shards:
            self.world.invariants.source_is_gone(self, source)
            self._fail("exception", "damaged", CheckpointDamaged("a part is missing"))
            return
        self.step = self.last_save = claimed
        self.world.invariants.restored(self, shards)

    def _read_part(self, rank):
        for holder in self._holders[rank]:
            slot = self.provider.slots.get(holder.slot)
            if slot and slot.reachable and (part := slot.parts.get((self.source.id, rank))):
                return shard(part.step, part.end_of)
        return None

    def _train(self):
        config, world = self.config, self.world
        usual = world.step_seconds(self.size)
        self._enter("warm-up")
        metrics = {}
        while not (self.loop_end.late and self.step == self.loop_end.step):
            votes = self._vote()
            yield from self._collective(usual * max(rank.node.slowdown for rank in self.ranks))
            self.step += 1
            metrics = {"eval/loss": eval_loss(self.step)} if is_due(self.step, config.eval_every) else {}
            seconds, offsets = world.now - self.activity[1], (self.step - 1, self.step)
            self.ranks[0].send(reports.Stepped(self.step, {"loss": 1.0}, seconds, 0.0, 1, 1.0, False, offsets))
            for rank in self.ranks:
                rank.own_work = usual * rank.node.slowdown
            world.invariants.stepped(self)
            if config.keep_every and (self.step + 1) % config.keep_every == 0:
                world.reach("kept step")
            if self.step == self.loop_end.step and not self.loop_end.late:
                break

            self._enter("save")
            while (plan := plan_after_step(config, self.step, self.last_save, votes)).wait:
                yield from self._collective(1.0)
                votes = self._vote()
            if plan.snapshot:
                yield from self._snapshot(reports.Snapshotted(self.step, metrics, 0.0, plan.save, plan.halt))
            if plan.halt:
                return
            self._enter("step")
        self._enter("save")
        world.reach("end")
        yield from self._snapshot(reports.Snapshotted(self.step, metrics, 0.0, save=True, last=True, final=True))

    def _answered(self, rank):
        return rank.control.permit.after == (self.last_snapshot.step if self.last_snapshot else None)

    def _has_room(self, rank):
        return self._answered(rank) and rank.control.permit.room

    def _part_of(self, rank):
        return Part(self.step, self.size, extra=rank.control.urgent and rank.control.permit.saving)

    def _vote(self):
        return agree([sum(column) for column in zip(*map(self._vote_of, self.ranks), strict=True)], self.size)

    def _vote_of(self, rank):
        control, last, now = rank.control, self.last_snapshot, self.world.now
        room = self._has_room(rank)
        saving = (not self._answered(rank) and last is not None and last.save) or control.permit.saving
        if room and last and control.permit.snapshots and rank.group.id not in rank.slot.loans:
            rank.slot.lend(rank.group.id, self._part_of(rank))
        due = self.config.snapshot_every is None and room and now >= self._next_snapshot
        return cast_votes(control, room=room, saving=saving, due=due, save_age=now - self._save_began)

    def _snapshot(self, report):
        yield lambda: not self._handing_back and all(map(self._has_room, self.ranks)) and self.healthy
        self.last_snapshot = report
        self.steps_without_snapshot = 0
        self._next_snapshot = self.world.now + SNAPSHOT_SECONDS
        self._handing_back = self.size
        for number, rank in enumerate(self.ranks):
            part = replace(self._part_of(rank), end_of=self.config.steps * report.final)
            rank.slot.lend(rank.group.id, part)
            rank.after(self.world.random.choice((0.05, 0.05, 0.3, 1.0)), self._hand_back, number, report)
        if report.save:
            self.last_save = self.step
            self._save_began = self.world.now

    def _hand_back(self, number, report):
        rank = self.ranks[number]
        if rank.generation is self:
            no_room = rank.slot.keep(rank.group.id, messages.SnapshotId(self.id, report.step, report.final), number)
            rank.send(reports.Snapshotted(**(vars(report) | {"no_room": no_room})))
            self._handing_back -= 1
            self.wake()
