"""Generations of workers, and the `WorkerLauncher` that starts them.

A generation follows `worker/life.py`, `training/loop.py` and `training/saver.py`, and takes its decisions from the real
`plan_after_step`. Each rank has its own delay to the driver, and its own uploads and snapshots.
"""

import math
from collections import deque

from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.interfaces import LauncherLost
from elastic_fsdp.errors import CheckpointDamaged, StorageUnavailable
from elastic_fsdp.training import reports
from elastic_fsdp.training.save_policy import SAVE_TIMEOUT, Votes, agree, is_due, plan_after_step
from tests.simulation.slots import eval_loss, receipt, shard, shard_name
from tests.simulation.storage import RUN
from tests.simulation.timeline import Process


class Rank:
    def __init__(self, generation, number, node):
        self.generation = generation
        self.world = generation.world
        self.number = number
        self.node = node
        self.latency = self.world.random.choice((0.01, 0.01, 0.1, 0.6))
        self.dead = False
        self.stopped_at = None
        """When it last froze, died or fell silent."""
        self._unsent = []
        self._unread = deque()
        self.go = None
        self.halt = self.urgent = self.cancel = False
        self.saves_ordered = 0
        self.settled = None
        self.replicas = {}
        self.jobs = []

    @property
    def responsive(self):
        return self.stopped_at is None

    @property
    def busy(self):
        return any(not job.done for job in self.jobs)

    def stop(self):
        if self.responsive:
            self.stopped_at = self.world.now

    def freeze(self, seconds):
        self.stop()
        self.generation.was_frozen = True
        if seconds < math.inf:
            self.world.timeline.after(seconds, self._thaw)

    def _thaw(self):
        if not (self.dead or self.node.silent):
            self.stopped_at = None
            for message in self._unsent:
                self.send(message)
            self._unsent.clear()
            self.read_orders()

    def send(self, message):
        if self.responsive:
            self.generation.post(self.latency, self.number, message)
        else:
            self._unsent.append(message)

    def deliver(self, order):
        self._unread.append(order)
        self.read_orders()

    def read_orders(self):
        while self._unread and self.responsive:
            self._obey(self._unread.popleft())
        self.generation.wake()

    def _obey(self, order):
        if isinstance(order, messages.Go | messages.HaltOrder):
            self.replicas = {id_: order.slots[id_] for id_ in order.replicas[self.number]} if order.replicas else {}
        match order:
            case messages.Go():
                self.go = order
            case messages.HaltOrder():
                self.halt = True
                self.urgent = self.urgent or order.urgent
            case messages.StopSnapshots():
                self.replicas = {}
            case messages.SaveOrder():
                self.saves_ordered += 1
            case messages.UploadAgain() if self.number in order.ranks:
                self.in_background(self.upload(self.generation.directory))
            case messages.Settled():
                self.settled = order.directory

    @property
    def saving(self):
        return self.settled != self.generation.directory

    def vote(self):
        generation = self.generation
        paced = generation.config.snapshot_every is None
        return Votes(
            halt=self.halt and (self.urgent or not self.saving),
            save_ordered=self.saves_ordered > generation.orders_answered,
            snapshot_due=paced and bool(self.replicas) and not self.busy and self.world.now >= generation.next_snapshot,
            saving=self.saving,
            save_overdue=self.world.now - generation.save_began >= SAVE_TIMEOUT,
        )

    def in_background(self, work):
        """Run `work` after what is queued, as the saver's one thread does."""
        earlier = [job for job in self.jobs if not job.done]

        def job():
            yield lambda: all(each.done for each in earlier)
            yield from work
            self.world.timeline.after(0, self.generation.wake)

        self.jobs = [*earlier, Process(self.world.timeline, job())]

    def upload(self, directory):
        world = self.world
        end = world.now + world.upload_seconds()
        while world.now < end and not self.cancel:
            yield min(end - world.now, 2.0) + 0.001
        for seconds in world.store.outlast_outage():
            if self.cancel:
                break
            yield seconds
        yield lambda: self.responsive
        if self.cancel or world.store.down:
            self.send(reports.Saved(directory, None, StorageUnavailable("cancelled, or the storage did not answer")))
            return
        # Whatever the buffer holds by now: the invariants notice if that is not the step that was to be saved.
        world.store.write(f"{RUN}/{directory}/{shard_name(self.number)}", self.generation.buffer)
        self.send(reports.Saved(directory, receipt(self.number)))
        if len(world.store.folders[f"{RUN}/{directory}"]) == len(self.generation.ranks):
            world.reach("commit")

    def snapshot(self, step):
        id_ = messages.SnapshotId(self.go.start_index, step)
        slots = dict(self.replicas)
        metrics = self.generation.metrics
        if not self.world.script.snapshots_fit:
            self.replicas = {}
            self.send(messages.Snapshotted(step, (), {}, 0.0, no_room="the node is full"))
            return
        yield self.world.random.uniform(0.05, 1.0)
        # A slot that holds two snapshots waits for the driver to free one, and a silent one runs into the timeout.
        deadline = self.world.now + 60.0
        while self.world.now < deadline and any(_blocks(slot, id_) for slot in slots.values()):
            yield 0.5
        yield lambda: self.responsive
        written = [k for k, slot in slots.items() if slot.reachable and id_ > slot.decided and not _blocks(slot, id_)]
        for key in written:
            slots[key].snapshots.setdefault(id_, {})[self.number] = self.generation.buffer
        self.send(messages.Snapshotted(step, tuple(written), metrics, 0.0))


def _blocks(slot, snapshot):
    return slot.dead_from is None and (slot.node.silent or len(slot.snapshots.keys() - {snapshot}) >= 2)


class Generation:
    def __init__(self, launcher, id_, slots):
        self.launcher = launcher
        self.world = launcher.world
        self.config = launcher.config
        self.id = id_
        self.slots = slots
        nodes = [slot.node for slot in slots]
        self.world.random.shuffle(nodes)
        self.ranks = [Rank(self, number, node) for number, node in enumerate(nodes)]
        self.checked_in = self.started = self.halted = self.broken = self.was_frozen = False
        self.activity = ("boot", self.world.now)
        self.step = self.last_save = 0
        self.buffer = self.directory = None
        self.metrics = {}
        self.orders_answered = 0
        self.save_began = self.next_snapshot = 0.0
        self.process = Process(self.world.timeline, self._live())

    @property
    def training(self):
        return self.started and not (self.halted or self.broken)

    @property
    def healthy(self):
        return not self.broken and all(rank.responsive for rank in self.ranks)

    def post(self, delay, rank, message):
        self.world.timeline.after(delay, self.launcher.inbox.append, messages.Envelope(self.id, rank, message))

    def wake(self):
        self.process.wake()
        for rank in self.ranks:
            for job in rank.jobs:
                job.wake()

    def heartbeats(self):
        if not self.checked_in:
            return {}
        now = self.world.now
        activity, since = self.activity
        alive = messages.Heartbeat(activity, now - since, 0)
        return {
            rank.number: alive if rank.responsive else messages.Heartbeat(activity, 0.0, 0, age=now - rank.stopped_at)
            for rank in self.ranks
        }

    def kill(self, rank):
        """A peer's collective fails at once, or else Ray Train notices."""
        rank.dead = True
        rank.stop()
        if not self.broken:
            self.broken = self.process.done = True
            peer = next((other for other in self.ranks if other.responsive), None)
            if peer and self.checked_in and self.world.random.random() < 0.5:
                peer.send(messages.Failed("collective", "Connection closed by peer", ""))
            ended = messages.GenerationEnded("a worker died", {rank.number: "SIGKILL"})
            self.post(self.world.random.uniform(0.5, 2.0), messages.FROM_LAUNCHER, ended)

    def end(self):
        self.broken = self.process.done = True
        for rank in self.ranks:
            rank.dead = True
            rank.stop()

    def _enter(self, activity):
        self.activity = (activity, self.world.now)

    def _collective(self, seconds):
        yield seconds * self.world.random.uniform(0.8, 1.2)
        yield lambda: self.healthy

    def _send_from_all(self, message):
        for rank in self.ranks:
            rank.send(message)

    def _fail(self, error):
        self.broken = True
        self._send_from_all(messages.Failed("exception", str(error), "", error))
        self._enter("idle")

    def _live(self):
        world = self.world
        world.reach("boot")
        yield world.script.boot_seconds / 2
        for rank in self.ranks:
            if rank.node.gone:
                self.kill(rank)
                return
        if any(rank.node.silent for rank in self.ranks):
            ended = messages.GenerationEnded("the placement timed out", {}, placement_timed_out=True)
            self.post(60.0, messages.FROM_LAUNCHER, ended)
            return
        self.checked_in = True
        for rank in self.ranks:
            rank.send(messages.CheckIn(rank.node.name, 1000 * self.id + rank.number, None))
        yield from self._collective(world.script.boot_seconds / 2)
        self._enter("ready")
        self._send_from_all(messages.Ready())
        yield lambda: all(rank.go for rank in self.ranks)

        self._enter("restore")
        world.reach("restore")
        go = self.ranks[0].go
        yield from self._collective(2.0)
        yield from self._restore(go)
        if self.broken:
            return
        self._send_from_all(messages.Restored(self.step))
        if isinstance(go.source, messages.FromSnapshot) and go.source.must_save:
            self.metrics = go.source.metrics
            yield from self._begin(save=True, snapshot=False)
        yield from self._train()
        self.halted = True
        self._enter("idle")
        self._send_from_all(reports.Halted(self.step))
        while True:
            yield lambda: all(rank.vote().save_ordered and not rank.saving for rank in self.ranks)
            yield from self._begin(save=True, snapshot=False)

    def _restore(self, go):
        source = go.source
        if source is None:
            claimed, shards = 0, [shard(0)]
        elif isinstance(source, messages.FromSnapshot):
            claimed = source.id.step
            shards = [_read_part(go, rank) for rank in range(len(source.objects))]
        else:
            yield from self.world.store.outlast_outage()
            if self.world.store.down:
                self._fail(StorageUnavailable("the storage did not answer"))
                return
            claimed = source.step
            folder = f"{RUN}/{source.directory}"
            shards = [self.world.store.read(f"{folder}/{shard_name(rank)}") for rank in range(source.world_size)]
        if None in shards:
            self.world.invariants.source_is_gone(self, source)
            self._fail(CheckpointDamaged("a part is missing"))
            return
        self.step = self.last_save = claimed
        self.world.invariants.restored(self, shards)

    def _train(self):
        config = self.config
        self._enter("warm-up")
        while True:
            yield from self._collective(self.world.script.step_seconds)
            votes = self._vote()
            self.step += 1
            self.metrics = {"eval/loss": eval_loss(self.step)} if is_due(self.step, config.eval_every) else {}
            seconds = self.world.now - self.activity[1]
            offsets = (self.step - 1, self.step)
            self.ranks[0].send(reports.Stepped(self.step, {"loss": 1.0}, seconds, 0.0, 1, 1.0, False, offsets))
            if self.step == config.steps:
                return
            if config.keep_every and (self.step + 1) % config.keep_every == 0:
                self.world.reach("kept step")

            self._enter("save")
            while (plan := plan_after_step(config, self.step, self.last_save, votes)).wait:
                yield from self._collective(1.0)
                votes = self._vote()
            if plan.cancel_save:
                for rank in self.ranks:
                    rank.cancel = bool(rank.replicas)
            if plan.save or plan.snapshot:
                yield from self._begin(save=plan.save, snapshot=plan.snapshot)
            if plan.halt:
                if plan.snapshot and not plan.save:
                    yield lambda: not any(rank.busy for rank in self.ranks)
                elif plan.snapshot:
                    yield lambda: all(len(rank.jobs) < 2 or rank.jobs[0].done for rank in self.ranks)
                return
            self._enter("step")

    def _vote(self):
        counts = [sum(column) for column in zip(*(rank.vote() for rank in self.ranks), strict=True)]
        return agree(counts, len(self.ranks))

    def _begin(self, *, save, snapshot):
        yield lambda: self.healthy and not any(rank.busy for rank in self.ranks)
        self.buffer = shard(self.step)
        if snapshot:
            self.next_snapshot = self.world.now + 5.0
            for rank in self.ranks:
                if rank.replicas:
                    rank.in_background(rank.snapshot(self.step))
        if save:
            self.directory = new_directory(self.step)
            self.last_save = self.step
            self.save_began = self.world.now
            self.orders_answered = self.ranks[0].saves_ordered
            self._send_from_all(reports.Saving(self.directory, self.step, self.metrics, 0.0))
            for rank in self.ranks:
                rank.cancel = False
                rank.in_background(rank.upload(self.directory))
            self.world.reach("save")


def _read_part(go, rank):
    for id_ in go.source.objects[shard_name(rank)]:
        slot = go.slots[id_]
        if slot.reachable and rank in slot.snapshots.get(go.source.id, {}):
            return slot.snapshots[go.source.id][rank]
    return None


class SimulatedLauncher:
    def __init__(self, world, config, slots):
        self.world = world
        self.config = config
        self.generations = {}
        self.inbox = []
        self.alive = False
        self.waited = False
        """The driver's last call of `collect` was prepared to wait."""
        self._slots = slots

    def open(self):
        self.alive = True
        self.inbox = []

    def die(self):
        self.alive = False
        for generation in self.generations.values():
            generation.end()

    def close(self):
        self.die()
        for generation in list(self.generations):
            self.end(generation)

    def boot(self, generation, nodes):
        slots = [self._slots.slots[id_] for id_ in sorted(nodes)]
        self.generations[generation] = Generation(self, generation, slots)
        if not self.alive:
            self.generations[generation].end()

    def order(self, generation, order):
        if not self.alive:
            raise LauncherLost("the mailbox died")
        workers = self.generations[generation]
        if isinstance(order, messages.Go):
            self.world.invariants.starting(workers)
            workers.started = True
        elif isinstance(order, messages.HaltOrder):
            self.world.reach("hand-over")
        for rank in workers.ranks:
            self.world.timeline.after(rank.latency, rank.deliver, order)

    def collect(self, timeout):
        self.waited = timeout > 0
        if not self.alive:
            raise LauncherLost("the mailbox died")
        envelopes = list(self.inbox)
        self.inbox.clear()
        return envelopes, {id_: generation.heartbeats() for id_, generation in self.generations.items()}

    def first_dead(self, generation):
        return next(((rank.number, "SIGKILL") for rank in self.generations[generation].ranks if rank.dead), None)

    def end(self, generation):
        workers = self.generations.pop(generation)
        self.world.invariants.ending(workers)
        for slot in workers.slots:
            slot.last_used = self.world.now
        workers.end()
