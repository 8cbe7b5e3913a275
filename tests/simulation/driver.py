"""One job: the real supervisor and committer, set up as `ElasticTrainer` does, on the simulated cluster."""

import threading

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cluster.driver.state.committer import Committer
from elastic_fsdp.cluster.driver.supervisor import Supervisor
from elastic_fsdp.cluster.interfaces import Cluster, Hardware
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.observe.events import EventBus
from tests.simulation.slots import SimulatedSlots
from tests.simulation.storage import SimulatedStorage, SimulatedThread
from tests.simulation.timeline import Process


class Driver:
    def __init__(self, world, config):
        """Claims the run, or raises StorageUnavailable."""
        self.world = world
        self.config = config
        self.frozen = False
        self.fenced_at = None
        self.held_up_until = 0.0  # The end of the last tick in which a call blocked.
        self.bounds = config.workers  # Those that the user has last asked for.
        self.stop = threading.Event()
        log = RunLog(SimulatedStorage(world.store, on_append=lambda: world.invariants.appending(self)))
        log.claim(config.model_dump(include={"steps", "keep", "keep_every", "keep_best"}))

        self.claim = log.driver
        self.requests = log.requests
        self.slots = SimulatedSlots(world, config)
        self._thread = SimulatedThread(world, self)
        bus = EventBus(lambda event: world.hear(self, event))
        self._committer = Committer(log, config, {}, bus.warn, self._thread)
        hardware = Hardware(world.script.device, {"CPU": 1.0})
        cluster = Cluster(hardware, self.slots, lambda: world.now, world.random)
        self.supervisor = Supervisor(config, cluster, self._committer, bus, self.stop)
        self.process = Process(world.timeline, self._run())

    def lose_actors(self):
        for slot in self.slots.slots.values():
            slot.die(self.world.now)

    def die(self):
        self.lose_actors()
        self.process.done = self._thread.process.done = True

    def freeze(self, seconds):
        self.frozen = True
        self.world.timeline.after(seconds, self._thaw)

    def _thaw(self):
        self.frozen = False
        self.fenced_at = self.world.now  # It could not know any sooner.
        self.process.wake()
        self._thread.process.wake()

    def _run(self):
        busy_ticks = 0
        while True:
            yield lambda: not self.frozen
            try:
                outcome = self.supervisor.tick()
            except ElasticError as error:
                outcome = error
            if outcome:
                break
            self.slots.flush()
            if self.slots.blocked:
                self.held_up_until = self.world.now + self.slots.blocked
            self.world.invariants.check(self)
            busy_ticks = 0 if self.slots.waited or self.slots.blocked else busy_ticks + 1
            assert busy_ticks < 30, "the policy does not come to rest"
            # Ticks come later than real ones mostly do, which saves time and varies what each of them sees.
            pause = 0.01 if busy_ticks else self.world.random.choice(self.world.script.ticks)
            yield self.slots.blocked + pause
            self.slots.blocked = 0.0
        self.slots.generation = None  # Whatever ends it now is judged with the outcome.
        self.supervisor.close()
        self._committer.close("ended", timeout=60)
        self.world.driver_ended(self, outcome)
