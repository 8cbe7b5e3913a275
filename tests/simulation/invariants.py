"""What must hold whatever happens. Each check looks at the simulated cluster and the stored run, not at the driver."""

import math
import re
from collections import Counter

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.errors import Stopped, StorageError, TrainingFailed
from tests.simulation.script import LATEST_TICK
from tests.simulation.state import eval_loss, frozen_shard, shard, shard_name
from tests.simulation.storage import RUN, SimulatedStorage

MAX_SHARDS = 4
PROCESS_KNOWN = 10.0
SILENCE_KNOWN = 15.0


class Invariants:
    def __init__(self, world):
        self._world = world
        self._log = RunLog(SimulatedStorage(world.store))
        self._saved = {}
        """Every commit that the log has ever shown, by directory."""
        self._frozen = {}  # By their content, where frozen weights were first stored.
        self.committed = 0
        self.finished = 0
        """The greatest length at which the run has been committed as ended."""
        self._committed_at = 0.0
        self._announced = 0
        self._reached = 0
        self._in_memory = 0
        """The step of a snapshot that no fault has touched since it was confirmed."""
        self._last_snapshot = 0
        self._last_step = 0
        self._disturbed_at = 0.0
        self._largest = 0  # The most slots that the job may hold.
        self._sizes = ()
        self._heirs = self._counted_at = None
        self._scaled_at = None
        self.proved = set()  # The nodes that have trained, or passed a proof.
        self._shed = set()
        self.slowest = {}  # By node, the worst slowdown that it has had.
        self.came_back = {}  # By node, when its last silence ended.
        self._progress = 0
        self._ending = False  # A job that has given up may yet take a step before it halts.
        self.faults_since_progress = 0

    def check(self, driver):
        self.check_commits()
        if driver is self._world.driver:
            self._check_slots(driver)
            self._check_workers(driver)
        if driver.fenced_at is not None and not self._world.store.down:
            since = max(driver.fenced_at, self._world.store.down_until)
            assert self._world.now - since < 60, "a driver that has been taken over goes on"

    # No commit is lost, and every step to keep is saved

    def check_commits(self):
        store = self._world.store
        if not store.changed:
            return
        self._log.check()
        live = self._log.commits
        for commit in live:
            if commit.directory not in self._saved:
                self._committed(commit)
                store.changed.add(f"{RUN}/{commit.directory}")
            if f"{RUN}/{commit.directory}" in store.changed:
                objects = store.folders[f"{RUN}/{commit.directory}"]
                shards = [objects.get(shard_name(rank)) for rank in range(commit.world_size)]
                whole = "manifest.json" in objects and set(shards) == {shard(commit.step, commit.end_of)}
                assert whole, f"a commit is lost: step {commit.step} holds {shards}"
            self._check_frozen(commit)
        store.changed.clear()

        settings = self._world.script.settings
        live_steps = {commit.step for commit in live}
        newest = sorted(self._saved.values())[-settings["keep"] :]
        assert live_steps.issuperset(newest), f"a commit is lost: {newest} were saved, and {live_steps} are left"
        if every := settings["keep_every"]:
            missing = set(range(every, self.committed + 1, every)) - live_steps
            assert not missing, f"keep_every names step {missing}, which has no checkpoint"
        if every := settings.get("eval_every"):
            best = min(range(every, self.committed + 1, every), key=eval_loss, default=None)
            assert best is None or best in live_steps, f"keep_best needs step {best}, which has no checkpoint"

    def _check_frozen(self, commit):
        expected = frozen_shard(commit.step, self._world.script)
        objects = dict(self._world.store.folders[f"{RUN}/{commit.frozen.directory}"]) if commit.frozen else {}
        if expected or objects:
            whole = objects.pop("manifest.json", None) and set(objects.values()) == {expected}
            assert whole, f"a commit is lost: the frozen weights of step {commit.step} are {objects}"
            assert sum(map(len, objects.values())) == commit.frozen.nbytes, "a part of the frozen weights is lost"
            first = self._frozen.setdefault(expected, commit.frozen)
            assert first == commit.frozen, f"frozen weights are stored again for step {commit.step}"

    def _committed(self, commit):
        further = (commit.step, commit.end_of) > (self.committed, self.finished)
        assert further, f"a commit is lost: step {commit.step} follows {self.committed}"
        if commit.end_of:
            assert commit.step == self._world.loop_ends[commit.end_of].step, f"the run ends at step {commit.step}"
            self.finished = commit.end_of
        assert commit.step <= self._reached, f"a step is skipped: {commit.step} is saved before it was trained"
        self._saved[commit.directory] = self.committed = commit.step
        self._committed_at = self._world.now

    def claim(self):
        self.check_commits()
        driver = self._log.state.driver
        return driver and driver.id

    def appending(self, driver):
        assert driver.fenced_at is None, "a driver that has been taken over writes to the log"

    # No step is skipped, and no work is thrown away

    def restored(self, generation, shards):
        step = generation.step
        assert shard(step, generation.config.steps) not in shards, "a final state is trained on"
        end_of = generation.source.end_of if isinstance(generation.source, Commit) else 0
        assert set(shards) == {shard(step, end_of)}, f"a step is skipped: {shards} were restored as step {step}"
        assert step <= self._reached, f"a step is skipped: {step} is restored, and {self._reached} was trained"
        if self._is_current(generation):
            assert step >= generation.at_least, f"work is lost: step {step} is restored, and not {generation.at_least}"

    def source_is_gone(self, generation, source):
        if self._is_current(generation):
            assert not isinstance(source, Commit), f"a commit is lost: step {source.step} went during its restore"
            assert source.id.step > min(self._in_memory, generation.at_least), "a snapshot went during its restore"

    def snapshots_are_at_risk(self):
        """A slot has gone, or its node has."""
        self._disturbed_at = self._world.now
        self._in_memory = 0

    def driver_began(self):
        self.check_commits()
        self._in_memory = self._last_snapshot = self.faults_since_progress = 0
        self._announced = self._progress = self.committed
        self._ending = False
        self._take_bounds(self._world.driver.bounds)
        self._scaled_at = None

    def _take_bounds(self, bounds):
        self._sizes = self._world.sizes(bounds)
        self._largest = self._sizes[-1]

    def hear(self, driver, event):
        data = event.data
        if event.kind == "step":
            self._reached = max(self._reached, data["step"])
        if driver is not self._world.driver:
            return
        if event.kind == "resume":
            self._last_step = data["step"]
        elif event.kind == "step":
            driver.slots.generation.stepped = True
            assert data["step"] == self._last_step + 1, f"a step is skipped before {data['step']}"
            self._last_step = data["step"]
            if data["step"] > self._progress and not self._ending:
                self._progress = data["step"]
                self.faults_since_progress = self._faults_to_come(driver)
        elif event.kind == "snapshot":
            self._last_snapshot = data["step"]
            self._in_memory = data["step"] if self._is_intact(driver.slots) else 0
        elif event.kind == "scale":
            self._take_bounds((data["min_workers"], data["max_workers"]))
            self._scaled_at = self._world.now
        elif event.kind == "node" and "faster without" in event.message:
            assert data["node"] in self.slowest, f"{data['node']} is called slow, and never was"
            if data["change"] == "left out":  # A suspect stays in the job until another node comes.
                self._leaving_out_as_slow(driver, data["node"])
        elif event.kind == "warning" and re.search("lost before it was saved|do not fit", event.message):
            self._disturbed_at = self._world.now
            self._in_memory = 0
        elif event.kind == "warning" and not (driver.config.snapshot_every != 0 and self._world.script.snapshots_fit):
            self._in_memory = 0  # Without snapshots, the state of a failed save makes room for the next.
        elif event.kind == "checkpoint":
            self.check_commits()
            assert self._saved.get(data["directory"]) == data["step"], "a commit is announced, and is not in the log"
            self._announced = data["step"]
        elif event.kind == "decision":
            self._ending |= data["reason"] == "the job is ending"
            assert data["reason"], f"{data['action']} has no reason"
            if data["action"] == "give_back":
                self._giving_back(driver, data["slots"])
            elif data["action"] == "shed":
                self._shed.update(driver.slots.slots[id_] for id_ in data["slots"])
            elif data["action"] == "halt" and not data["urgent"]:
                self._handing_over(driver, int(re.findall(r"\d+", data["reason"])[-1]))

    def ending(self, generation):
        if not generation.halted and self._world.script.device == "cuda":
            for group in generation.groups:
                group.spoiled = True
        calm = self._is_intact(generation.provider) and self._world.now - self._disturbed_at > 2 * LATEST_TICK
        intact = calm and generation.healthy and not any(group.troubled for group in generation.groups)
        # A generation is ended in its first step rather than halted.
        if intact and generation.stepped and self._is_current(generation):
            assert generation.halted, f"work is lost: workers are ended at step {generation.step} without a halt"
            self._in_memory = generation.step  # So a planned change redoes no step.

    def stepped(self, generation):
        self._reached = max(self._reached, generation.step)
        self.proved.update(rank.node for rank in generation.ranks)
        generation.steps_without_snapshot += 1
        if self._world.now - self._disturbed_at < 45 or not self._is_intact(generation.provider):
            generation.steps_without_snapshot = 0
        # The state that it began from may fill the room that a save leaves, if that had to be moved.
        if generation.last_snapshot is None and generation.ranks[0].control.permit.saving:
            generation.steps_without_snapshot = 0
        # So may a save that was cut off by a lost slot, and the one that waits behind it.
        uploads = [part for slot in generation.slots for part in slot.in_transit if part.step <= generation.last_save]
        if uploads and generation.last_save > min(part.step for part in uploads):
            generation.steps_without_snapshot = 0
        if generation.config.snapshot_every != 0 and self._world.script.snapshots_fit and self._is_current(generation):
            assert generation.steps_without_snapshot < 30, "snapshots have stopped"

    # One generation trains, on workers and nodes that can be trusted

    def starting(self, generation, earlier):
        assert earlier is None or not earlier.training, "two generations train"
        generation.at_least = max(self._announced, self._in_memory)

    def joining(self, worker):
        if self._world.script.device == "cuda":
            assert not worker.saw_a_fault, "a survivor of a fault is reused on a GPU"
            users = [each for each in worker.slot.workers.values() if each.generation]
            assert users == [worker], "two processes are on one GPU"

    def _handing_over(self, driver, size):
        proved = sum(slot.node in self.proved for slot in driver.slots.slots.values())
        assert proved >= size, f"the job halts for a node that has not been proved: {proved} of {size} slots have"

    def _leaving_out_as_slow(self, driver, node):
        world = self._world
        others = [slot for slot in driver.slots.slots.values() if slot.node and slot.node.name != node]
        without = max(size for size in self._sizes if size <= len(others))
        with_it = world.step_seconds(driver.slots.generation.size) * max(self.slowest.values())
        assert world.step_seconds(without) < with_it, f"{node} is left out as slow, and the job is slower for it"

    # Nothing boots without need

    def booting(self, provider, order):
        room = 2 if provider.config.standby or self._world.script.spent else 1
        for slot in order.slots:
            sound = sum(not (group.dismissed or group.spoiled) for group in provider.groups_at[slot])
            assert sound < room, f"a needless boot: slot {slot} has its workers"

    def dismissing(self, group):
        script = self._world.script
        # On a GPU, a spare that has built a slow model ahead displaces the worker that holds the device.
        displaced = script.device == "cuda" and any(worker.has_trained for worker in group.workers)
        out_of_touch = group.owner.node.silent or self._world.now - self.came_back.get(group.owner.node, -99) < 40
        assert group.spoiled or script.spent or displaced or out_of_touch, (
            f"a needless boot: group {group.id} is ended, and nothing is wrong with it"
        )

    # A slot's memory is bounded

    def copying(self, provider, part):
        """The bound does not hold where one node has most of the slots, since the others take all its parts."""
        generation = provider.generation
        if self._counted_at != self._world.now:
            self._counted_at = self._world.now
            known = [slot for slot in provider.slots.values() if slot.known]
            own = set() if generation.ended else set(generation.slots)
            sizes = Counter(slot.node for slot in known if self._stays(slot) or slot in own).values()
            self._heirs = sum(sizes) if generation.ended else math.inf if 2 * max(sizes, default=0) <= sum(sizes) else 0
        if part:
            part.heirs = min(part.heirs, self._heirs)
            urgent = generation.urged
            part.extra |= generation.ended and (urgent or any(slot.in_transit for slot in generation.slots))

    def slot_grew(self, slot):
        parts = {*slot.parts.values(), *slot.loans.values(), *slot.in_transit}
        most = MAX_SHARDS if slot.provider.config.snapshot_every != 0 else 1
        if most > 1:
            parts = {part for part in parts if not part.extra}
        if len(parts) <= most or slot.provider is not (self._world.driver and self._world.driver.slots):
            return
        # A shard is a rank's part at the smallest size that these parts were made at, or moved for.
        shards = sum(1 / part.world for part in parts) * min(min(part.world, part.heirs) for part in parts)
        held = [(snapshot.generation, snapshot.step, rank) for snapshot, rank in slot.parts]
        assert shards < most + 0.01, f"slot {slot.id} holds too many shards, {shards:.1f}: {held} and one more"

    # Faults are soon known, and nothing leaks

    def _check_workers(self, driver):
        provider, now = driver.slots, self._world.now
        for group in provider.groups.values():
            if group.struck_at and not group.dismissed and all(slot.reachable for slot in group.slots):
                since = max(group.struck_at, driver.held_up_until, self.came_back.get(group.owner.node, 0))
                assert now - since < PROCESS_KNOWN, f"a dead or frozen process of group {group.id} goes unnoticed"
        for id_ in provider.slots:
            assert sum(not group.dismissed for group in provider.groups_at[id_]) <= 2, f"workers leak at slot {id_}"
            assert len(provider.groups_at[id_]) <= 5, f"dismissed workers leak at slot {id_}"
        assert len(provider.stores) <= len(provider.slots) + 1, "a rendezvous leaks"

    def _check_slots(self, driver):
        now = self._world.now
        usable = 0
        for slot in driver.slots.slots.values():
            assert slot.dead_from is None or now - slot.dead_from < 45, "a slot leaks: it died, and is still held"
            if slot.known and slot.node.silent:
                since = max(slot.node.silent_since, driver.held_up_until)
                assert now - since < SILENCE_KNOWN, f"the silence of {slot.node.name} goes unnoticed"
            usable += slot.node is None or self._stays(slot)
        # After `scale`, a slot that is too many stays until its state is safe elsewhere.
        if self._scaled_at is None or now - self._scaled_at > 900:
            assert usable <= self._largest, f"a slot leaks: the job holds or asks for {usable}"

    def _stays(self, slot):
        return slot.node.deadline is None and slot.node.name not in self._world.left_out and slot not in self._shed

    def _is_intact(self, provider):
        return all(slot.node is None or slot.reachable for slot in provider.slots.values())

    def _giving_back(self, driver, ids):
        for slot in (driver.slots.slots[id_] for id_ in ids):
            if slot.node and slot.started < self._world.now - 3 and slot.reachable:
                idle = self._world.now - slot.last_used
                assert idle >= 15, f"a slot is given back {idle:.1f} s after it fell idle"

    # A job ends only for a reason

    def driver_ended(self, driver, outcome):
        self.check_commits()
        assert not driver.slots.slots, "a slot leaks: it outlives its driver"
        assert not driver.slots.groups, "workers outlive their driver"
        assert not driver.slots.stores, "a rendezvous leaks: it outlives its driver"
        if driver.fenced_at is not None:
            return
        if isinstance(outcome, Commit):
            assert (outcome.step, outcome.end_of) == (self.committed, self.finished), "the job ends with an old commit"
            assert self.finished == driver.config.steps, f"the job ends at step {outcome.step}, and the run has not"
        elif isinstance(outcome, Stopped):
            assert driver.stop.is_set()
            assert self.committed >= self._in_memory, f"the job stopped without saving step {self._in_memory}"
        elif isinstance(outcome, TrainingFailed):
            assert self.faults_since_progress >= 3, f"the job gave up without three faults: {outcome}"
        else:
            assert isinstance(outcome, StorageError), repr(outcome)
            assert self._world.now - self._committed_at > 900, f"an outage is not waited out: {outcome}"

    def _is_current(self, generation):
        return self._world.driver is not None and generation.provider is self._world.driver.slots

    def _faults_to_come(self, driver):
        """Faults that have struck, and that the driver may not have noticed yet."""
        generation = driver.slots.generation
        return (not generation.healthy) + sum(group.spoiled for group in driver.slots.groups.values())
