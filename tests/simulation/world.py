"""Plays a script: the cluster, the events, and a user who starts the job again whenever it has ended."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace

from elastic_fsdp.cluster.policy.scaling import useful_sizes
from elastic_fsdp.config import Config
from elastic_fsdp.errors import StorageUnavailable
from tests.simulation.driver import Driver
from tests.simulation.invariants import Invariants
from tests.simulation.slots import Node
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

    def reach(self, moment):
        if moment == self._awaited:
            self._awaited = None
            self._main.wake()

    def hear(self, driver, event):
        self.events.append(replace(event, time=self.now))
        if event.kind == "node" and event.data["change"] == "left out":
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
        self.store.end_outages()
        config = Config(run=RUN, steps=1, **self.script.settings)
        sizes = useful_sizes(config.world_sizes, config.global_batch)
        while self._room() < sizes[0]:
            self._add_node()
        best = max(size for size in sizes if size <= self._room())
        deadline = self.now + RECOVERY_TIMEOUT
        goal = self.invariants.committed + 3
        while not self._trains(best, goal, config.standby and self.script.endless):
            assert self.now < deadline, f"the job does not move on to {best} workers once the faults have stopped"
            yield 5.0
        self._user_present = False
        if self.script.endless:
            self.driver.stop.set()
        deadline = self.now + RECOVERY_TIMEOUT + (0 if self.script.endless else 300 * self.script.upload_seconds)
        while self.drivers:
            assert self.now < deadline, "the job does not end once the faults have stopped"
            yield 5.0
        assert all(node.free == self.script.slots_per_node for node in self.nodes), "a slot leaks"

    def _room(self):
        return self.script.slots_per_node * sum(node.deadline is None and not node.silent for node in self.nodes)

    def _trains(self, size, step, standby):
        generations = list(self.driver.launcher.generations.values()) if self.driver else []
        settled = [g for g in generations if g.healthy and len(g.ranks) == size and g.checked_in]
        trains = any(generation.training and generation.step >= step for generation in settled)
        return trains and (not standby or any(not generation.started for generation in settled))

    # Drivers

    def _start_driver(self):
        """Returns whether the storage let a driver claim the run."""
        self.invariants.check_commits()
        if self._steps <= self.invariants.committed:
            self._steps += 10**6 if self.script.endless else self.random.randint(10, 200)
        try:
            driver = Driver(self, Config(run=RUN, steps=self._steps, **self.script.settings))
        except StorageUnavailable:
            # The claim may have gone through all the same.
            self._fence_if_claimed()
            return False
        self._fence_if_claimed()
        self.note(f"a driver begins, towards step {self._steps}")
        self.driver = driver
        self.drivers.append(driver)
        self.invariants.driver_began()
        return True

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

    def _worker(self, event):
        generations = list(self.driver.launcher.generations.values()) if self.driver else []
        # Mostly the generation that the moment is about.
        spare = (event.moment == "boot") != (event.target % 7 == 0)
        generations = [generation for generation in generations if generation.started != spare] or generations
        ranks = [rank for generation in generations for rank in generation.ranks if not rank.dead]
        return ranks[event.target % len(ranks)] if ranks else None

    def _node(self, event):
        nodes = [node for node in self.nodes if node.deadline is None and not node.silent]
        return nodes[event.target % len(nodes)] if nodes else None

    def _ranks_on(self, node):
        generations = [generation for driver in self.drivers for generation in driver.launcher.generations.values()]
        return [rank for generation in generations for rank in generation.ranks if rank.node is node]

    def _kill(self, event):
        if rank := self._worker(event):
            self.invariants.faults_since_progress += 1
            rank.generation.kill(rank)
        return rank

    def _freeze(self, event):
        if rank := self._worker(event):
            self.invariants.faults_since_progress += 1
            rank.freeze(event.seconds)
        return rank

    def _kill_launcher(self, event):
        if self.driver:
            self.invariants.faults_since_progress += 1
            self.driver.launcher.die()
        return self.driver

    def _stop(self, event):
        if self.driver:
            self.driver.stop.set()
        return self.driver

    def _join(self, event):
        return self._add_node()

    def _add_node(self):
        self.nodes.append(Node(f"node-{next(self._node_numbers)}", self.script.slots_per_node))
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

    def _silence(self, event):
        if node := self._node(event):
            self.note(f"{node.name} falls silent")
            node.silent = True
            self._disturb(node)
            for rank in self._ranks_on(node):
                rank.stop()
            self.timeline.after(event.seconds, self._remove, node)
        return node

    def _remove(self, node):
        self.note(f"{node.name} goes")
        self._disturb(node)
        self.nodes.remove(node)
        node.gone = True
        for driver in self.drivers:
            for slot in driver.slots.slots.values():
                if slot.node is node:
                    slot.die(known_from=self.now + self.random.choice((0, 0, 0.5, 3)))
        for rank in self._ranks_on(node):
            rank.generation.kill(rank)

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
