"""The driver's loop: observe the cluster, let the policy decide, and carry that out."""

import math
import threading
from contextlib import closing, suppress

from elastic_fsdp.checkpoint.run import requests
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.health import Health
from elastic_fsdp.cluster.driver.inbox import Inbox
from elastic_fsdp.cluster.driver.incidents import Incidents
from elastic_fsdp.cluster.driver.members.capacity import Capacity
from elastic_fsdp.cluster.driver.members.generation import Generation
from elastic_fsdp.cluster.driver.members.generation_manager import GenerationManager
from elastic_fsdp.cluster.driver.members.proofs import Proofs
from elastic_fsdp.cluster.driver.members.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.members.worker_pool import WorkerPool
from elastic_fsdp.cluster.driver.reporting import Reporter
from elastic_fsdp.cluster.driver.slow_nodes import SlowNodes
from elastic_fsdp.cluster.driver.state.committer import Committer
from elastic_fsdp.cluster.driver.state.recovery import Recovery
from elastic_fsdp.cluster.interfaces import Cluster, SlotLost
from elastic_fsdp.cluster.policy import actions, scaling
from elastic_fsdp.cluster.policy.timing import Timing
from elastic_fsdp.cluster.policy.view import Phase, Rules, View
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ElasticError, Stopped
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import count

_TICK_SECONDS = 0.1


class Supervisor:
    def __init__(
        self, config: Config, cluster: Cluster, committer: Committer, bus: EventBus, stop: threading.Event
    ) -> None:
        self.config = config
        self.cluster = cluster
        self.committer = committer
        self.bus = bus
        self.stop = stop
        self.now = cluster.clock()
        self.pool = pool = SlotPool(cluster.slots)
        self.workers = WorkerPool(pool)
        on_gpus = cluster.hardware.device_type == "cuda"
        self.manager = GenerationManager(pool, self.workers, exclusive=on_gpus, shard_size=config.shard_size)
        self.capacity = Capacity(config, cluster, pool, bus)
        self.recovery = Recovery(config, pool, committer, bus, self.now)
        self.health = Health(pool, bus, self.recovery.committed.step, config.world_sizes[0])
        self.reporter = Reporter(bus, self.workers)
        self.incidents = Incidents(pool, self.workers, self.manager, self.health, self.reporter, config.hang_timeout)
        self.proofs = Proofs(self.workers, cluster.slots)
        self.timing = Timing()
        self._micro_batches = config.micro_batches
        self.slow_nodes = SlowNodes(pool, bus, self._micro_batches)
        self.manager.on_end += [self.recovery.generation_ended, self.reporter.ended, lambda _: self.slow_nodes.reset()]
        self.inbox = Inbox(
            pool,
            self.workers,
            self.manager,
            self.capacity,
            self.recovery,
            self.health,
            self.reporter,
            self.incidents,
            self.proofs,
            self.timing,
            ending=lambda: self._ending,
        )
        self._take_bounds(config)
        # Why the job will leave the run unfinished, once what can be saved has been.
        self.interruption: ElasticError | None = None
        self._just_acted = True

    def run(self) -> Commit:
        """Return the run's final commit, or raise the reason why there will be none."""
        with closing(self):
            while True:
                if commit := self.tick():
                    return commit

    def tick(self) -> Commit | None:
        """Observe, decide and act once. Returns the run's final commit once there is one."""
        busy = self._just_acted or self.inbox.unread or self.pool.has_unsent
        answers = self.cluster.slots.poll(0 if busy else _TICK_SECONDS)
        self.now = self.cluster.clock()
        self._just_acted = False
        self._hear_the_user()
        self.inbox.take(answers, self.now)
        self._watch()
        if not self.recovery.committed.final:
            self._act()
        self.pool.flush()
        return self.recovery.latest if self.recovery.finished else None

    def close(self) -> None:
        self.proofs.close()
        self.manager.close()
        self.pool.release([*self.pool.pending, *self.pool.locations])

    @property
    def _ending(self) -> bool:
        running = self.manager.running
        on_last_step = running is not None and running.step >= self.config.steps  # Its final snapshot is on the way.
        return self.interruption is not None or self.recovery.safe.final or on_last_step

    def _take_bounds(self, config: Config) -> None:
        self.sizes = scaling.useful_sizes(config.world_sizes, self._micro_batches)
        self.capacity.min_workers = self.health.min_workers = self.sizes[0]
        self.reporter.sizes(config, self.sizes)

    def _hear_the_user(self) -> None:
        self.committer.poll(self.now)
        if self.interruption is None and (self.stop.is_set() or self.committer.stop_requested):
            self.bus.emit("stopping", "stopping after a save")
            self.interruption = Stopped()
        for request in self.committer.take_requests():
            running = self.manager.running
            match request:
                case requests.SaveRequest():
                    self.recovery.saves.soon = "it was asked for"
                case requests.ScaleRequest(workers=(fewest, most)):
                    lower = f"{fewest} to " if fewest < most else ""
                    message = f"from now on the job takes {lower}{count(most, 'worker')}"
                    self.bus.emit("scale", message, min_workers=fewest, max_workers=most)
                    self._take_bounds(self.config.model_copy(update={"workers": request.workers}))
                    self.capacity.ask_again()
                case requests.ProfileRequest() if running and request.rank < running.size:
                    self.workers.send(running.workers[request.rank], messages.ProfileOrder(request.steps))
                case requests.ProfileRequest():
                    self.bus.warn(f"there is no rank {request.rank} to profile just now; ask again once it trains")

    def _watch(self) -> None:
        self.incidents.poll(self.now)
        running = self.manager.running
        training = running if running and running.phase is Phase.TRAINING else None
        for group, problem in self.proofs.poll(training, self.now):
            self.incidents.failed_proof(group, problem, self.now)
        if training and not self.workers.booting:
            slow = self.slow_nodes.poll(training, self.now, self.timing.step_seconds, self.sizes)
            self.health.leave_out_slow(slow, self.now)
        self.interruption = self.interruption or self.incidents.fatal or self.health.reason_to_give_up()
        self.health.avoid_bad_nodes(self.capacity.unusable, self.now)
        self.capacity.say_if_waiting(self.now, idle=not (running or self._ending), trained=self.reporter.trained)
        if self.recovery.poll(self.now, running, ending=self._ending) and running:
            self.manager.end(running, self.now)
        elif running and running.restored:
            self.manager.allow(running, self.recovery.permit(running))
        self.reporter.watch_spares(self.manager.running, self.manager.numbers, self.now)

    def _act(self) -> None:
        if self.interruption and not (self.manager.running or self.recovery.saves.busy or self.recovery.unsaved):
            raise self.interruption
        self.capacity.note_use(self.manager.used, self.now)
        # Without a spare, a recipe whose workers serve only once would have every resize wait for a boot.
        rules = Rules(self.sizes, standby=self.config.standby or not self.workers.reusable)
        for action in scaling.decide(self._view(), rules):
            self.reporter.decided(action)
            if not isinstance(action, actions.Stay):
                self._just_acted = True
                with suppress(SlotLost):  # The policy decides again.
                    self._carry_out(action)

    def _view(self) -> View:
        recovery, saves, current = self.recovery, self.recovery.saves, self.manager.current
        attempt = saves.tracker.attempt
        return View(
            now=self.now,
            slots=self.workers.views(),
            generation=current.view if current else None,
            used=self.manager.used,
            ending=self._ending,
            ends_before_a_boot=self.timing.ends_before_a_boot(self.config.steps - current.step) if current else False,
            flaps=self.pool.flaps(self.now),
            nodes_left_out=len(self.pool.avoided),
            to_replace=self.pool.to_replace,
            time_to_leave=self.timing.time_to_leave(saves.seconds(self.now)),
            replicas=recovery.needed_replicas,
            awaited_slots=self.health.awaited_slots(self.now),
            can_restore=recovery.can_restore,
            can_hand_over=recovery.can_hand_over,
            can_save=saves.can_begin(self.now),
            reason_to_save=saves.reason(self.now),
            kept_save_failed=attempt is not None and attempt.awaits_retry,
            unsaved_snapshot=recovery.unsaved is not None and recovery.unsaved not in saves.wanted,
            boot_after=self.incidents.boots.not_before,
            ask_after=self.capacity.ask_after,
            give_back_after=self.capacity.give_back_after,
        )

    def _carry_out(self, action: actions.Action) -> None:
        generation = self.manager.running
        match action:
            case actions.Ask(number):
                self.pool.ask(number)
            case actions.Release(slots):
                self.pool.release(slots)
            case actions.GiveBack(slots):
                self.capacity.give_back(slots, self.now)
            case actions.Shed(slots):
                self.pool.shed(slots)
            case actions.Boot(slots, spare):
                groups = self.workers.boot(slots, self.now, spare=spare, build_ahead=generation is not None)
                self.reporter.launched(groups, generation)
            case actions.Start(slots):
                source = self.recovery.source()
                partial = source is None or (isinstance(source, Commit) and "model" in self.config.allow_changes)
                generation = self.manager.start(slots, source, self.recovery.skip, self.now, restores_all=not partial)
                self.incidents.limit.rounds = math.ceil(self._micro_batches / generation.size)
                self.reporter.formed(generation)
            case actions.Halt(urgent=urgent) if generation:
                self.reporter.cause = self._cause_of_halt(generation)
                self.manager.halt(generation, urgent=urgent)
            case actions.Save() if generation:
                generation.save_ordered = True  # The next permit says so.
            case actions.End() if generation:
                self.manager.end(generation, self.now)
            case actions.RetrySave():
                self.recovery.saves.tracker.retry()
            case actions.SaveSnapshot() if self.recovery.unsaved:
                self.recovery.saves.want(self.recovery.unsaved, afterwards=True)

    def _cause_of_halt(self, generation: Generation) -> str:
        leaving = generation.slots - self.pool.staying.keys()
        if any(self.health.is_slow(self.pool.locations[slot].node) for slot in leaving):
            return "straggler"
        return "growth" if not leaving else "scale" if self.pool.all_shed(leaving) else "node leaving"
