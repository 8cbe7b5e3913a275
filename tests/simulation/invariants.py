"""What must hold whatever happens. Each check looks at the simulated cluster and the stored run, not at the driver."""

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.errors import Stopped, StorageError, TrainingFailed
from tests.simulation.slots import eval_loss, shard, shard_name
from tests.simulation.storage import RUN, SimulatedStorage


class Invariants:
    def __init__(self, world):
        self._world = world
        self._log = RunLog(SimulatedStorage(world.store))
        self._saved = {}
        """Every commit that the log has ever shown, by directory."""
        self.committed = 0
        self._committed_at = 0.0
        self._announced = 0
        self._reached = 0
        self._in_memory = 0
        """The step of a snapshot that no fault has touched since it was confirmed."""
        self._last_snapshot = 0
        self._last_step = 0
        self._running = None
        self._stepped = set()
        self._progress = 0
        self._ending = False  # A job that has given up may yet take a step before it halts.
        self.faults_since_progress = 0

    def check(self, driver):
        self.check_commits()
        self._check_slots(driver)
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
                whole = "manifest.json" in objects and set(shards) == {shard(commit.step)}
                assert whole, f"a commit is lost: step {commit.step} holds {shards}"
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

    def _committed(self, commit):
        assert commit.step > self.committed, f"a commit is lost: step {commit.step} follows {self.committed}"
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
        assert set(shards) == {shard(step)}, f"a step is skipped: {shards} were restored as step {step}"
        assert step <= self._reached, f"a step is skipped: {step} is restored, and {self._reached} was trained"
        if self._is_current(generation):
            assert step >= generation.at_least, f"work is lost: step {step} is restored, and not {generation.at_least}"

    def source_is_gone(self, generation, source):
        if self._is_current(generation):
            assert not isinstance(source, Commit), f"a commit is lost: step {source.step} went during its restore"
            assert source.id.step > min(self._in_memory, generation.at_least), "a snapshot went during its restore"

    def snapshots_are_at_risk(self):
        """A node or the driver has gone."""
        self._in_memory = 0

    def driver_began(self):
        self.check_commits()
        self._in_memory = self._last_snapshot = self.faults_since_progress = 0
        self._announced = self._progress = self.committed
        self._ending = False

    def hear(self, driver, event):
        data = event.data
        if event.kind == "step":
            self._reached = max(self._reached, data["step"])
        if driver is not self._world.driver:
            return
        if event.kind == "resume":
            self._last_step = data["step"]
            self._running = driver.launcher.generations[data["generation"]]
        elif event.kind == "step":
            assert data["step"] == self._last_step + 1, f"a step is skipped before {data['step']}"
            self._last_step = data["step"]
            self._stepped.add(self._running)
            if data["step"] > self._progress and not self._ending:
                self._progress = data["step"]
                self.faults_since_progress = self._faults_to_come(driver)
        elif event.kind == "snapshot":
            self._last_snapshot = data["step"]
            intact = all(slot.node is None or slot.reachable for slot in driver.slots.slots.values())
            self._in_memory = data["step"] if intact else 0
        elif event.kind == "checkpoint":
            self.check_commits()
            assert self._saved.get(data["directory"]) == data["step"], "a commit is announced, and is not in the log"
            self._announced = data["step"]
        elif event.kind == "decision":
            self._ending |= data["reason"] == "the job is ending"
            assert data["reason"], f"{data['action']} has no reason"
            if data["action"] == "give_back":
                self._giving_back(driver, data["slots"])

    def ending(self, generation):
        self._reached = max(self._reached, generation.step)
        intact = generation.healthy and not generation.was_frozen and all(slot.reachable for slot in generation.slots)
        # A generation is ended in its first step rather than halted.
        if intact and generation in self._stepped and self._is_current(generation):
            self.check_commits()
            safe = max(self.committed, self._last_snapshot)
            assert generation.step <= safe, (
                f"work is lost: workers are ended at step {generation.step}, with {safe} safe"
            )

    # No two generations train

    def starting(self, generation):
        others = generation.launcher.generations.values()
        assert not any(other.training for other in others), "two generations train"
        if self._world.script.device == "cuda":
            assert not any(other.started for other in others), "two generations are on the GPUs"
        generation.at_least = max(self._announced, self._in_memory)

    # No slot leaks

    def _check_slots(self, driver):
        now = self._world.now
        usable = 0
        for slot in driver.slots.slots.values():
            assert slot.dead_from is None or now - slot.dead_from < 45, "a slot leaks: it died, and is still held"
            assert len(slot.snapshots) <= 2, "a slot holds more than two snapshots"
            usable += slot.node is None or (slot.node.deadline is None and slot.node.name not in self._world.left_out)
        assert usable <= driver.config.max_workers, f"a slot leaks: the job holds or asks for {usable}"
        generations = driver.launcher.generations.values()
        assert len(generations) <= 4, "workers leak"
        for generation in generations:
            self._reached = max(self._reached, generation.step)

    def _giving_back(self, driver, ids):
        for slot in (driver.slots.slots[id_] for id_ in ids):
            if slot.node and slot.started < self._world.now - 3 and slot.reachable:
                idle = self._world.now - slot.last_used
                assert idle >= 15, f"a slot is given back {idle:.1f} s after it fell idle"

    # A job ends only for a reason

    def driver_ended(self, driver, outcome):
        self.check_commits()
        assert not driver.slots.slots, "a slot leaks: it outlives its driver"
        assert not driver.launcher.generations, "workers outlive their driver"
        if driver.fenced_at is not None:
            return
        if isinstance(outcome, Commit):
            assert outcome.step == self.committed == driver.config.steps
        elif isinstance(outcome, Stopped):
            assert driver.stop.is_set()
            assert self.committed >= self._in_memory, f"the job stopped without saving step {self._in_memory}"
        elif isinstance(outcome, TrainingFailed):
            assert self.faults_since_progress >= 3, f"the job gave up without three faults: {outcome}"
        else:
            assert isinstance(outcome, StorageError), repr(outcome)
            assert self._world.now - self._committed_at > 900, f"an outage is not waited out: {outcome}"

    def _is_current(self, generation):
        return self._world.driver is not None and generation.launcher is self._world.driver.launcher

    def _faults_to_come(self, driver):
        """Faults that have struck, and that the driver may not have noticed yet."""
        generations = driver.launcher.generations.values()
        return sum(not generation.healthy for generation in generations) + (not driver.launcher.alive)
