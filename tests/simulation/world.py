"""Plays a script: the cluster, the events, and a user who starts the job again whenever it has ended."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace

from elastic_fsdp.checkpoint.run.requests import SaveRequest, ScaleRequest
from elastic_fsdp.cluster.policy.scaling import useful_sizes
from elastic_fsdp.config import Config
from elastic_fsdp.errors import StorageUnavailable
from tests.simulation.driver import Driver
from tests.simulation.invariants import Invariants
from tests.simulation.slots import Node
from tests.simulation.state import End
from tests.simulation.storage import RUN, Store
from tests.simulation.timeline import Process, Timeline

MOMENT_TIMEOUT = 30.0
RECOVERY_TIMEOUT = 3000.0  # A node is left out for half an hour, and growth may wait ten minutes.


class World:
    def __init__(self, script):
        self.script = script
        self.timeline = Timeline()
        self.random = random.Random(script.seed)
        self.store = Store(self.timeline)
        self.invariants = Invariants(self)
        self.nodes = []
        self.left_out = set()
        self.driver = None
        self.drivers = []
        self.trace = []
        self.events = []
        """What the drivers emitted."""
        self.played = Counter()
        """By kind and moment, the events that found something to strike."""
        self._node_numbers = itertools.count()
        self._steps = 0
        self.loop_ends = {}  # By the run's length.
        self._faults_go_on = True
        self._awaited = None
        self._user_present = True
        for _ in range(script.nodes):
            self._add_node()
        self._start_driver()
        self._main = Process(self.timeline, self._play())

    @property
    def now(self):
        return self.timeline.now

    def run(self):
        while not self._main.done:
            self.timeline.advance()

    def note(self, text):
        self.trace.append(f"{self.now:9.2f}  {text}")

    def upload_seconds(self):
        return self.script.upload_seconds * self.random.uniform(0.7, 1.3)

    def step_seconds(self, size):
        batch, largest = self.script.settings["global_batch"], self.script.settings["workers"][1]
        return self.script.step_seconds * math.ceil(batch / size) / math.ceil(batch / largest)

    def sizes(self, bounds):
        config = Config(run=RUN, steps=1, **(self.script.settings | {"workers": bounds}))
        return useful_sizes(config.world_sizes, config.global_batch)

    def reach(self, moment):
        if moment == self._awaited:
            self._awaited = None
            self._main.wake()

    def hear(self, driver, event):
        self.events.append(replace(event, time=self.now))
        if event.kind == "node" and event.data["change"] in ("left out", "suspect"):
            self.left_out.add(event.data["node"])
        shown = {"step": event.data["step"]} if event.kind == "step" else dict(event.data)
        shown.pop("directory", None)  # Its name is random.
        # A warning may go on with the age of a checkpoint, by the real clock.
        message = event.message.partition(";")[0]
        self.note(f"  {'old driver: ' * (driver is not self.driver)}{event.kind} {shown or message}")
        self.invariants.hear(driver, event)

    # The script

    def _play(self):
        for event in self.script.events:
            moment = yield from self._wait_for(event.moment)
            yield event.delay
            self.note(f"{event.kind.upper()} at {moment}: {event}")
            if getattr(self, f"_{event.kind.replace(' ', '_')}")(event):
                self.played[event.kind, moment] += 1
        yield from self._recover()

    def _wait_for(self, moment):
        if moment == "any time":
            return moment
        deadline = self.now + MOMENT_TIMEOUT
        self._awaited = moment
        self.timeline.after(MOMENT_TIMEOUT, self._main.wake)
        yield lambda: self._awaited is None or self.now >= deadline
        return "any time" if self._awaited else moment

    def _recover(self):
        """Once the faults stop, the job must train and save at its best size, and end when it is told to."""
        self.note("THE FAULTS STOP")
        self._faults_go_on = False
        self.store.end_outages()
        bounds = self.script.settings["workers"]
        if self.driver and self.driver.bounds != bounds:
            self._ask_for(bounds)
        for node in self.nodes:
            node.slowdown, node.cut_off = 1.0, False
        sizes = self.sizes(bounds)
        while self._room() < sizes[0]:
            self._add_node()
        deadline = self.now + RECOVERY_TIMEOUT
        goal = self.invariants.committed + 3
        while not self._trains(best := max(size for size in sizes if size <= self._room()), goal):
            assert self.now < deadline, f"the job does not move on to {best} workers once the faults have stopped"
            yield 5.0
        self._user_present = False
        if self.script.endless:
            self.driver.stop.set()
        deadline = self.now + RECOVERY_TIMEOUT + (0 if self.script.endless else 300 * self.script.upload_seconds)
        while self.drivers:
            assert self.now < deadline, "the job does not end once the faults have stopped"
            yield 5.0
        assert all(node.free == node.size for node in self.nodes), "a slot leaks"

    def _room(self):
        return sum(node.size for node in self.nodes if node.deadline is None and not node.silent)

    def _trains(self, size, step):
        generation = self.driver and self.driver.slots.generation
        if not (generation and generation.training and generation.healthy):
            return False
        standby = self.script.endless and self.driver.config.standby
        has_spares = all(len(slot.workers) == 2 for slot in generation.slots)
        return generation.size == size and generation.step >= step and (has_spares or not standby)

    # Drivers

    def _start_driver(self):
        """Returns whether the storage let a driver claim the run."""
        self.invariants.check_commits()
        if self._steps == self.invariants.finished:
            more = 10**6 if self.script.endless else self.random.randint(10, 200)
            self._steps = max(self._steps + 1, self.invariants.committed + more)
            self.loop_ends[self._steps] = self.choose_end()
        try:
            driver = Driver(self, Config(run=RUN, steps=self._steps, **self.script.settings))
        except StorageUnavailable:
            # The claim may have gone through all the same.
            self._fence_if_claimed()
            return False
        self._fence_if_claimed()
        self.note(f"a driver begins, towards step {self._steps} and {self.loop_ends[self._steps]}")
        self.driver = driver
        self.drivers.append(driver)
        self.invariants.driver_began()
        return True

    def choose_end(self):
        if self.script.early_ends and self._faults_go_on and self.random.random() < self.script.early_ends:
            more = self.random.choice((0, self.random.randint(1, 30), self.random.randint(1, 30)))
            if (step := self.invariants.committed + more) < self._steps:
                return End(step, late=not more or self.random.random() < 0.6)
        return End(self._steps)

    def _fence_if_claimed(self):
        if self.driver and self.invariants.claim() != self.driver.claim:
            self.driver.fenced_at = self.now
            self.driver = None

    def driver_ended(self, driver, outcome):
        self.note(f"a driver ends: {outcome if isinstance(outcome, Exception) else 'finished'}")
        self.invariants.driver_ended(driver, outcome)
        self.drivers.remove(driver)
        if driver is self.driver:
            self.driver = None
        self._restart_soon()

    def _restart_soon(self):
        def restart():
            if self._user_present and self.driver is None and not self._start_driver():
                self._restart_soon()

        self.timeline.after(5.0, restart)

    # Events. Each returns whether it found something to strike.

    def _worker(self, event, *, spare=False):
        groups = self.driver.slots.groups.values() if self.driver else []
        alive = [w for group in groups for w in group.workers if w.responsive and w.slot.dead_from is None]
        # Mostly one that the moment is about.
        spare = spare or (event.moment == "boot") != (event.target % 7 == 0)
        workers = [worker for worker in alive if (worker.generation is None) == spare] or alive
        return workers[event.target % len(workers)] if workers else None

    def _node(self, event):
        nodes = [node for node in self.nodes if node.deadline is None and not node.silent]
        return nodes[event.target % len(nodes)] if nodes else None

    def _slots_on(self, node):
        return [slot for driver in self.drivers for slot in driver.slots.slots.values() if slot.node is node]

    def _kill(self, event, *, spare=False):
        if worker := self._worker(event, spare=spare):
            self.invariants.faults_since_progress += 1
            worker.group.strike()
            worker.die()
        return worker

    def _kill_spare(self, event):
        return self._kill(event, spare=True)

    def _freeze(self, event):
        worker = self._worker(event)
        if worker is None or worker.group.id not in worker.slot.workers:
            return False
        self.invariants.faults_since_progress += 1
        worker.freeze(event.seconds)
        return True

    def _hang(self, event):
        worker = self._worker(event)
        if not (worker and worker.generation and worker.generation.activity[0] == "step"):
            return False
        self.invariants.faults_since_progress += 1
        worker.hung = worker.group.spoiled = True
        return True

    def _kill_slot(self, event):
        slots = [slot for slot in self.driver.slots.slots.values() if slot.node] if self.driver else []
        if slots:
            self.invariants.snapshots_are_at_risk()
            slots[event.target % len(slots)].die(known_from=self.now + self.random.choice((0, 0.5)))
        return slots

    def _slow_down(self, event):
        if node := self._node(event):
            node.slowdown = (1.4, 2.0, 4.0)[event.target % 3]
            self.invariants.slowest[node.name] = max(node.slowdown, self.invariants.slowest.get(node.name, 1.0))
            self.timeline.after(event.seconds, setattr, node, "slowdown", 1.0)
        return node

    def _save(self, event):
        if self.driver:
            self.driver.requests.append(SaveRequest())
        return self.driver

    def _scale(self, event):
        smallest, largest = self.script.settings["workers"]
        most = max(smallest + 1, largest + 1 - event.target % 4)
        if self.driver:
            self._ask_for((min(smallest + event.target % 3 // 2, most - 1), most))
        return self.driver

    def _ask_for(self, bounds):
        self.driver.bounds = bounds
        self.driver.requests.append(ScaleRequest(workers=bounds))

    def _stop(self, event):
        if self.driver:
            self.driver.stop.set()
        return self.driver

    def _join(self, event):
        return self._add_node()

    def _join_cut_off(self, event):
        node = self._add_node()
        node.cut_off = True
        self.timeline.after(event.seconds, setattr, node, "cut_off", False)
        return node

    def _add_node(self):
        number, sizes = next(self._node_numbers), self.script.node_sizes
        self.nodes.append(Node(f"node-{number}", sizes[number % len(sizes)]))
        return self.nodes[-1]

    def _drain(self, event):
        if node := self._node(event):
            node.deadline = self.now + event.seconds
            if event.seconds < math.inf:
                self.timeline.after(event.seconds, self._remove, node)
        return node

    def _lose(self, event):
        if node := self._node(event):
            self._remove(node)
        return node

    def _silence(self, event, *, returns=False):
        if node := self._node(event):
            self.note(f"{node.name} falls silent")
            node.silent_since = self.now
            self._disturb(node)
            self.timeline.after(event.seconds, self._come_back if returns else self._remove, node)
        return node

    def _return(self, event):
        return self._silence(event, returns=True)

    def _come_back(self, node):
        self.note(f"{node.name} is back")
        node.silent_since = None
        self.invariants.came_back[node] = self.now
        self._disturb(node)
        for slot in self._slots_on(node):
            slot.deliver()
            for group in list(slot.provider.groups_at[slot.id]):
                for worker in group.workers:
                    worker.resume()

    def _remove(self, node):
        self.note(f"{node.name} goes")
        self._disturb(node)
        self.nodes.remove(node)
        for slot in self._slots_on(node):
            slot.die(known_from=self.now + self.random.choice((0, 0, 0.5, 3)))

    def _disturb(self, node):
        if self.driver and any(slot.node is node for slot in self.driver.slots.slots.values()):
            self.invariants.snapshots_are_at_risk()

    def _outage(self, event):
        if event.moment == "commit":
            self.store.begin_outage_during_write(event.target % 5, event.seconds)
        else:
            self.store.begin_outage(event.seconds)
        return True

    def _take_over(self, event):
        """The old driver is alive, frozen for a while, or dead. A new one cannot end its actors on another cluster."""
        old = self.driver
        if old is None:
            return False
        if not self._start_driver():
            self._restart_soon()
            return False
        if event.seconds == math.inf:
            old.die()
            self.drivers.remove(old)
        elif event.seconds:
            old.freeze(event.seconds)
            old.lose_actors()
        elif event.target % 2:
            old.lose_actors()
        return True


class Broken(AssertionError):
    pass


def play(script):
    """Returns the world after the script, or raises with the script and the last things that happened."""
    world = World(script)
    try:
        world.run()
    except Exception as error:
        ending = "\n".join(world.trace[-60:])
        replay = f"python -m tests.simulation {script.seed}"
        raise Broken(f"{error}\n\n{script}\n\n{ending}\n\nSeed {script.seed}: {error!r}. Replay: {replay}") from error
    return world
