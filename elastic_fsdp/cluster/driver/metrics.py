"""The run's figures as Ray metrics, which Ray's agent on the driver's node offers to Prometheus.

They are all gauges. Totals are the run's and not the process's, so they go on from where the last driver left them,
and they start at zero, which a Ray counter cannot.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import get_args
from urllib.parse import quote

from ray.util.metrics import Gauge

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.policy.faults import Kind
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.observe.event_reader import read_summaries
from elastic_fsdp.observe.event_writer import EventWriter
from elastic_fsdp.observe.events import Event
from elastic_fsdp.observe.goodput import NEW_DRIVER, ON_PURPOSE, account
from elastic_fsdp.observe.summary import MAX_SLOW_NODES, Summary
from elastic_fsdp.storage import Storage

PREFIX = "elastic_fsdp_"
METRICS = {
    "step": "Steps completed.",
    "steps": "The step at which the run ends.",
    "step_age_seconds": "Time since the last step, or since the driver's start.",
    "remaining_seconds": "Time to the last step at the present pace.",
    "loss": "The last step's loss.",
    "grad_norm": "The last step's gradient norm, before clipping.",
    "learning_rate": "The last step's learning rate.",
    "metric": "The run's own metrics, and the last evaluation's as eval/NAME.",
    "samples_per_second": "Throughput over the last 50 steps.",
    "tokens_per_second": "The same in the loss's weight, where that is not the number of samples.",
    "flops_per_gpu_second": "The model's FLOPs in those steps, for each GPU and second.",
    "flops_utilization": "That as a share of the GPUs' peak in bf16.",
    "step_seconds": "Mean length of those steps.",
    "data_wait_seconds": "Mean time that rank 0 waited for data in them.",
    "memory_bytes": "The most that a worker holds: peak reserved GPU memory, or resident memory on CPU.",
    "workers": "World size; 0 while nothing trains.",
    "min_workers": "The smallest world size that the settings allow.",
    "max_workers": "The largest.",
    "slow_nodes": "Nodes in use whose own work in a step has stayed well above the others'.",
    "slow_node_ratio": "A slow node's own work over the typical node's when it was named, by node; 1 afterwards.",
    "waiting": "1 while the cluster has no room for the smallest world size.",
    "ending": "1 once the driver has reached the last step or has been asked to stop.",
    "restarts": "Restarts of the run so far, by cause.",
    "steps_redone": "Steps of the run so far whose work was lost.",
    "checkpoint_step": "The latest checkpoint's step.",
    "checkpoint_age_seconds": "Time since its commit, or since the driver's start if there is none.",
    "checkpoint_interval_seconds": "The time between checkpoints that checkpoint_every asks for.",
    "save_stall_seconds": "Time for which the last checkpoint or snapshot held up training, by kind.",
    "upload_bytes_per_second": "The last checkpoint's size over the time from its start to its commit.",
    "wall_seconds": "The run's wall time so far, by part.",
    "goodput_ratio": "The share of it that went to useful steps and evaluation.",
}
LABELS = {
    "metric": "name",
    "restarts": "cause",
    "save_stall_seconds": "kind",
    "slow_node_ratio": "node",
    "wall_seconds": "part",
}
CAUSES = (*get_args(Kind), "node lost", "node leaving", "growth", "scale", "straggler", "rollback", NEW_DRIVER)
PUBLISH_SECONDS = 1.0

_MAX_NODE_SERIES = 4 * MAX_SLOW_NODES
_STANDARD = {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate"}

Sample = tuple[str, str, float]  # A metric's name, the value of its own label or "", and its value.


class Metrics:
    """A listener that publishes the gauges. Ages grow while nothing happens, so it has a thread of its own."""

    def __init__(self, config: Config, events: EventWriter, commits: Sequence[Commit]) -> None:
        self._config = config
        self._events = events
        self._commits = [(commit.step, commit.time) for commit in commits]
        self._last: dict[tuple[str, str], float] = {}
        self._bounds = (config.world_sizes[0], config.world_sizes[-1])
        self._once_slow: list[str] = []
        self._earlier: list[Summary] | None = None
        self._gauges = {name: _gauge(name, config.run) for name in METRICS}
        self._closing = threading.Event()
        self._publishing = threading.Lock()
        threading.Thread(target=self._work, name="metrics", daemon=True).start()

    def __call__(self, event: Event) -> None:
        data = event.data
        last = self._last
        if event.kind in ("step", "evaluation"):
            for name, value in data["metrics"].items():
                last[(_STANDARD[name], "") if name in _STANDARD else ("metric", name)] = value
        if event.kind == "step" and data["memory"]:
            last["memory_bytes", ""] = data["memory"]
        if event.kind in ("checkpoint", "snapshot"):
            last["save_stall_seconds", event.kind] = data["blocked"]
        if event.kind == "checkpoint":
            self._commits.append((data["step"], event.time))
            last["upload_bytes_per_second", ""] = data["bytes"] / max(data["seconds"], 1e-3)
        if event.kind == "scale":
            self._bounds = (data["min_workers"], data["max_workers"])
        if event.kind in ("resume", "rollback"):
            # Damage or a rollback may have taken the run back to before its newest checkpoints.
            self._commits = [commit for commit in self._commits if commit[0] <= data["step"]]

    def close(self) -> None:
        """Publish the last values, and stop. Call this before Ray is shut down."""
        self._publish()
        with self._publishing:
            self._closing.set()

    def _work(self) -> None:
        while not self._closing.wait(PUBLISH_SECONDS):
            if self._earlier is None:
                with suppress(ElasticError):
                    summaries = read_summaries(Storage(self._config.run, deadline=0))
                    self._earlier = [summary for name, summary in summaries.items() if name < self._events.name]
            self._publish()

    def _publish(self) -> None:
        with self._publishing:
            summary = self._events.summary_builder.summary(time.time())
            if summary and not self._closing.is_set():
                for name, value_of_label, value in self._samples(summary):
                    self._gauges[name].set(value, {LABELS[name]: label(value_of_label)} if name in LABELS else {})

    def _samples(self, now: Summary) -> Iterator[Sample]:
        config = self._config
        pace = now.pace
        saved_step, saved_at = next(reversed(self._commits), (0, now.began))
        values: dict[str, float | None] = {
            "step": now.step,
            "steps": config.steps,
            "step_age_seconds": now.time - (now.stepped_at or now.began),
            "workers": now.workers,
            "min_workers": self._bounds[0],
            "max_workers": self._bounds[1],
            "slow_nodes": now.slow_nodes,
            "waiting": now.activity == "waiting",
            "ending": now.activity == "saving" or now.outcome in ON_PURPOSE,
            "checkpoint_step": saved_step,
            "checkpoint_age_seconds": now.time - saved_at,
            "checkpoint_interval_seconds": config.checkpoint_seconds,
        }
        if pace:
            values |= pace.speeds | {"remaining_seconds": (config.steps - now.step) * pace.step_seconds}
            if isinstance(config.checkpoint_every, int):
                values["checkpoint_interval_seconds"] = config.checkpoint_every * pace.step_seconds
            if not now.workers:
                values |= {name: 0.0 for name in pace.speeds if not name.endswith("_seconds")}
        if self._earlier is not None:
            goodput = account([*self._earlier, now], now.step)
            values |= {"goodput_ratio": goodput.ratio, "steps_redone": goodput.steps_redone}
            yield from (("wall_seconds", part, seconds) for part, seconds in goodput.seconds.items())
            restarts = dict.fromkeys(CAUSES, 0) | goodput.restarts
            yield from (("restarts", cause, number) for cause, number in restarts.items())
        yield from ((name, "", float(value)) for name, value in values.items() if value is not None)
        yield from ((*key, value) for key, value in self._last.copy().items())
        yield from self._slow_node_samples(now)

    def _slow_node_samples(self, now: Summary) -> Iterator[Sample]:
        """Ray cannot remove a series, so a node that is no longer slow is set to 1."""
        ratios = {slow.node[:8]: slow.ratio for slow in now.slowest}
        self._once_slow = list(dict.fromkeys([*ratios, *self._once_slow]))[:_MAX_NODE_SERIES]
        yield from (("slow_node_ratio", node, ratios.get(node, 1.0)) for node in self._once_slow)


def _gauge(name: str, run: str) -> Gauge:
    gauge = Gauge(PREFIX + name, METRICS[name], ("run", LABELS[name]) if name in LABELS else ("run",))
    gauge.set_default_tags({"run": label(run)})
    return gauge


def label(text: str) -> str:
    """`text` with what could end a string in a query, and all but ASCII, written as in a URL."""
    return quote(text, safe=" /:@+=,", errors="backslashreplace")
