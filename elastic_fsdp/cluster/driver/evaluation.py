"""The driver of a job that evaluates one checkpoint. It has no claim on the run, and writes nothing there."""

import math
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import NoReturn

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.members.generation import Generation
from elastic_fsdp.cluster.driver.preflight import changed_order, changed_settings, read_a_little, running_users_code
from elastic_fsdp.cluster.driver.state.committer import Committer
from elastic_fsdp.cluster.driver.supervisor import Supervisor
from elastic_fsdp.cluster.interfaces import Cluster
from elastic_fsdp.config import Change, Config
from elastic_fsdp.data.build import bind, build_datasets
from elastic_fsdp.data.fingerprint import by_source, terms_after
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.errors import CheckpointDamaged, ConfigError, Stopped
from elastic_fsdp.observe.events import Event, EventBus
from elastic_fsdp.recipe import Program, Recipe
from elastic_fsdp.training.exact import check_settings
from elastic_fsdp.training.restore import check_resume, refuse_or_allow

_DECIDE_THE_NUMBERS = ("micro_batch", "precision", "compile", "weight_average")
_ROUNDING = 1e-4  # By this share a metric may differ from the logged one on other hardware.


def refuse_nothing_to_evaluate(program: Program, config: Config) -> None:
    check_settings(config)
    if isinstance(program, Recipe) and program.eval_data is None:
        raise ConfigError("there is no evaluation to run, since the recipe has no eval_data; add it")


def without_training_data(program: Program, checkpoint: Checkpoint) -> Program:
    """It stays for a loop that may ask for its length, and where an evaluation set may share its `set_epoch`."""
    sources = by_source(checkpoint.manifest.info["data"]).values()
    if callable(program) or any(source.get("set_epoch") for source in sources):
        return program
    return replace(program, data=lambda: range(1))


def check_evaluation(program: Program, config: Config, checkpoint: Checkpoint, notify: Callable[[str], None]) -> Terms:
    """Make the checks that need no worker, and settle the data."""
    saved, settings = checkpoint.manifest.info, config.model_dump(mode="json")
    terms = terms_after(saved["data"])
    found: dict[Change, list[str]] = {"seed": changed_order(saved["config"], settings)}
    if isinstance(program, Recipe):
        with running_users_code(config, notify):
            read_a_little(build_datasets(bind(program, terms), config.seed).evaluation)
            found["model"] = check_resume(bind(program, terms), config, checkpoint)
    refuse_or_allow(found, config, saved["step"], notify)
    for line in changed_settings(saved["config"], {name: settings[name] for name in _DECIDE_THE_NUMBERS}):
        notify(f"{line}, which may change the metrics")
    return terms


def gather_metrics(commit: Commit, bus: EventBus) -> dict[str, float]:
    """Returns a dict that the evaluation will fill. The user is told where it departs from the one in training."""
    metrics: dict[str, float] = {}

    def listen(event: Event) -> None:
        if event.kind == "image":
            bus.notice(
                f"the image {event.data['name']!r} is not stored, since the run stays as it is; on_event gets it"
            )
        elif event.kind == "evaluation":
            metrics.update(event.data["metrics"])
            for name, value in metrics.items():
                logged = commit.metrics.get(name, math.nan)
                if math.isfinite(logged) and not math.isclose(value, logged, rel_tol=_ROUNDING):
                    bus.notice(f"{name} is {value:.6g}, but was {logged:.6g} in training")

    bus.listeners.append(listen)
    return metrics


class NoCommitter(Committer):
    """Shows the driver a run that has one checkpoint, and no other driver or request."""

    def __init__(self, log: RunLog, config: Config, commit: Commit) -> None:
        thread = ThreadPool(1)
        thread.terminate()  # It takes no job, so nothing can be written.
        super().__init__(log, config, {}, lambda _: None, thread)
        self.commits = [commit]

    @property
    def what_is_left(self) -> str:
        return "before the evaluation had ended"

    def poll(self, now: float) -> None:
        pass

    def mark_damaged(self, commit: Commit, reason: str) -> NoReturn:
        raise CheckpointDamaged(reason)


class EvaluationSupervisor(Supervisor):
    """Starts generations until one has evaluated the checkpoint to the end. One that fails is followed by a new one."""

    def __init__(
        self, config: Config, cluster: Cluster, committer: Committer, bus: EventBus, stop: threading.Event
    ) -> None:
        endless = {"steps": sys.maxsize}  # No checkpoint ends this job.
        super().__init__(config.model_copy(update=endless), cluster, committer, bus, stop)
        self._evaluated: Commit | None = None
        self.manager.only_evaluates = True
        self.manager.on_end.append(self._note_end)

    def tick(self) -> Commit | None:
        if self.stop.is_set():
            raise Stopped(f"stopped on request {self.committer.what_is_left}")
        super().tick()
        return self._evaluated

    def _take_bounds(self, config: Config) -> None:
        self.sizes = config.world_sizes  # Each is of use, whatever the number of micro-batches in a step.

    def _note_end(self, generation: Generation) -> None:
        if len(generation.halted) == generation.size:
            [self._evaluated] = self.committer.commits
