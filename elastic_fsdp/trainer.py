"""`ElasticTrainer`: one call that starts a run, or resumes it, and sees it through whatever the cluster does."""

import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

import ray
from ray.exceptions import RayError

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.actors.actor_options import evict
from elastic_fsdp.cluster.actors.ray_launcher import RayLauncher
from elastic_fsdp.cluster.actors.ray_slots import RaySlots
from elastic_fsdp.cluster.console import without_ray_chatter
from elastic_fsdp.cluster.driver.committer import Committer
from elastic_fsdp.cluster.driver.connection import connect, stop_on_signals
from elastic_fsdp.cluster.driver.metrics import Metrics
from elastic_fsdp.cluster.driver.preflight import Plan, preflight
from elastic_fsdp.cluster.driver.supervisor import Supervisor
from elastic_fsdp.cluster.interfaces import Cluster, Hardware
from elastic_fsdp.cluster.messages import Setup
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ConfigError, Stopped, TakenOver, TrainingFailed
from elastic_fsdp.observe.event_writer import EventWriter
from elastic_fsdp.observe.events import Event, EventBus, guarded
from elastic_fsdp.observe.progress import ProgressDisplay
from elastic_fsdp.observe.tensorboard import TensorBoardWriter
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.storage import portable_environment, redact

_CLOSING_TIMEOUT = 60.0


@dataclass(frozen=True)
class Result:
    step: int
    metrics: dict[str, float]
    """The last step's loss, grad_norm, lr and the recipe's own metrics, and its evaluation as eval/NAME."""
    checkpoint: str
    """The URI of the last checkpoint's directory."""


class ElasticTrainer:
    """Trains `recipe` as `config` says. `on_event` is called on the driver with each event, and should be quick."""

    def __init__(self, recipe: Recipe, config: Config, *, on_event: Callable[[Event], None] | None = None) -> None:
        for name, value, kind in (("first", recipe, Recipe), ("second", config, Config)):
            if not isinstance(value, kind):
                raise ConfigError(
                    f"ElasticTrainer's {name} argument must be a {kind.__name__}, but is a {type(value).__name__}"
                )
        self.recipe = recipe
        self.config = config
        self._on_event = on_event
        self._stop = threading.Event()

    def fit(self) -> Result:
        """Train until `config.steps`, from the run's newest checkpoint if it has one.

        Raises an `elastic_fsdp.errors.ElasticError` where the run does not get there: `Stopped` and `TakenOver`
        among them.
        """
        # A program that has connected to Ray by itself has also chosen what it wants to see of Ray's output.
        quiet = nullcontext() if ray.is_initialized() else without_ray_chatter()
        with quiet, closing(ProgressDisplay(self.config.steps)) as display:
            bus = EventBus(display)
            if self._on_event:
                bus.listeners.append(guarded(self._on_event, bus))
            try:
                commit = self._fit(bus)
            finally:
                self._stop.clear()
        return Result(commit.step, dict(commit.metrics), f"{self.config.run}/{commit.directory}")

    def stop(self) -> None:
        """Ask `fit` to save at the next step boundary and raise `Stopped`. Any thread may call this."""
        self._stop.set()

    def _fit(self, bus: EventBus) -> Commit:
        config = self.config
        plan = preflight(self.recipe, config, bus.notice)
        for commit, reason in plan.damaged:
            bus.warn(f"the checkpoint of step {commit.step} is damaged, and is kept for inspection: {reason}")
        if plan.start and plan.start.step >= config.steps:
            for commit, reason in plan.damaged:
                plan.log.mark_damaged(commit, reason)
            bus.notice(f"{config.run} has already reached step {plan.start.step}; raise steps to train further")
            return plan.start

        forward_output = not ray.is_initialized()
        with connect(config, plan.last_device, bus.notice) as hardware, stop_on_signals(self._stop):
            setup = Setup(plan.job, os.getcwd(), tuple(sys.path), portable_environment(), forward_output)
            if "AWS_SESSION_TOKEN" in setup.environment:
                bus.warn("the workers get the driver's temporary AWS keys, and cannot save once those expire")
            return self._drive(plan, setup, hardware, bus)

    def _drive(self, plan: Plan, setup: Setup, hardware: Hardware, bus: EventBus) -> Commit:
        """Claim the run, supervise it to its end, and release it."""
        config = self.config
        log = plan.log
        log.refresh()
        older = log.state.driver
        log.claim(config.model_dump(include={"steps", "keep", "keep_every", "keep_best"}))
        if older and older.outcome is None:
            evict(older.id)
        for commit, reason in plan.damaged:
            log.mark_damaged(commit, reason)
        assert log.driver
        events = EventWriter(log.storage, log.driver, log.summary.length)
        marker = os.path.join(log.storage.uri, events.first_file) if log.storage.is_local else None
        curves = TensorBoardWriter(log.storage, events.name)
        metrics = Metrics(config, events, log.commits)
        for listener in (events, curves, metrics):
            bus.attach(listener)
        bus.emit(
            "start",
            f"training {config.run} to step {config.steps} on {hardware.device_type}",
            step=log.latest.step if log.latest else 0,
            driver=log.driver,
            host=socket.gethostname(),
            device=hardware.device_type,
            config=plan.info["config"],
        )

        committer = Committer(log, config, plan.info | {"device": hardware.device_type}, bus.warn, ThreadPool(1))
        outcome = "failed"
        message = ""
        timeout = _CLOSING_TIMEOUT
        try:
            slots = RaySlots(log.driver, config, hardware.resources, setup.environment, marker)
            cluster = Cluster(hardware, slots, RayLauncher(log.driver, setup, hardware))
            commit = Supervisor(config, cluster, committer, bus, self._stop).run()
            outcome = "finished"
            message = f"finished step {commit.step}: {config.run}/{commit.directory}"
            return commit
        except Stopped:
            outcome = "stopped"
            raise Stopped(f"stopped on request {_saved(committer)}; the same command resumes the run") from None
        except TakenOver:
            outcome = "taken over"
            raise
        except KeyboardInterrupt:
            outcome = "stopped"
            timeout = 0.5
            raise
        except RayError as error:
            raise TrainingFailed(
                f"lost touch with Ray {_saved(committer)}; the same command resumes the run: {redact(str(error))}"
            ) from None
        finally:
            committer.close(outcome, timeout)
            step = committer.commits[-1].step if committer.commits else 0
            failure = redact(str(sys.exception()) or repr(sys.exception())) if outcome == "failed" else ""
            bus.emit("end", message, outcome=outcome, step=step, error=failure)
            metrics.close()
            events.close(timeout)
            curves.close(min(timeout, 10.0))


def _saved(committer: Committer) -> str:
    return f"with step {committer.commits[-1].step} saved" if committer.commits else "before the first checkpoint"
