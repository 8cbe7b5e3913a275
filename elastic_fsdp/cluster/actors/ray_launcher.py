"""The driver's `WorkerLauncher` on Ray: a `Launcher` actor that starts the workers, and a `Mailbox` to reach them."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError
from ray.util import remove_placement_group

from elastic_fsdp.cluster.actors.actor_options import NODE_LABEL, actor_options, kill
from elastic_fsdp.cluster.actors.launcher import Launcher, launcher_environment
from elastic_fsdp.cluster.actors.mailbox import Mailbox
from elastic_fsdp.cluster.actors.ray_slots import ANSWER_SECONDS, drain_deadlines
from elastic_fsdp.cluster.interfaces import Hardware, LauncherLost
from elastic_fsdp.cluster.messages import CheckIn, Envelope, Heartbeat, Order, Placed, Setup


@dataclass
class _WorkerGroup:
    actors: dict[int, Any] = field(default_factory=dict)
    placement_group: Any = None


class RayLauncher:
    def __init__(self, driver: str, setup: Setup, hardware: Hardware) -> None:
        self._driver = driver
        self._setup = setup
        self._hardware = hardware
        self._watch_preemption = drain_deadlines() is None
        self._openings = itertools.count()
        self._groups: dict[int, _WorkerGroup] = {}

    def open(self) -> None:
        """Start both actors beside the driver, so that no other node's loss takes them."""
        number = next(self._openings)
        here = {"num_cpus": 0, "label_selector": {NODE_LABEL: ray.get_runtime_context().get_node_id()}}
        options = here | actor_options(self._driver, f"mailbox-{number}")
        # Every worker keeps one call open.
        self._mailbox: Any = ray.remote(Mailbox).options(**options, max_concurrency=100_000).remote(self._setup)

        environment = launcher_environment(watch_preemption=self._watch_preemption)
        options = here | actor_options(self._driver, f"launcher-{number}", **environment)
        launcher: Any = ray.remote(Launcher).options(**options)
        self._launcher = launcher.remote(self._mailbox, watch_preemption=self._watch_preemption)
        self._pending_call = self._launcher.wait.remote(ANSWER_SECONDS)

    def close(self) -> None:
        for generation in list(self._groups):
            self.end(generation)
        kill(self._launcher)
        kill(self._mailbox)

    def boot(self, generation: int, nodes: Mapping[int, str]) -> None:
        self._groups[generation] = _WorkerGroup()
        hardware = self._hardware
        self._launcher.boot.remote(generation, sorted(nodes.values()), hardware.device_type, hardware.threads)

    def order(self, generation: int, order: Order) -> None:
        # Waiting keeps the orders in sequence, which calls to an async actor otherwise are not.
        _result(self._mailbox.order.remote(generation, order))

    def collect(self, timeout: float) -> tuple[list[Envelope], dict[int, dict[int, Heartbeat]]]:
        if ray.wait([self._pending_call], timeout=0)[0]:
            _result(self._pending_call)
            self._pending_call = self._launcher.wait.remote(ANSWER_SECONDS)
        envelopes, heartbeats = _result(self._mailbox.collect.remote(timeout))
        for generation, rank, message in envelopes:
            group = self._groups.get(generation)
            if group and isinstance(message, Placed):
                group.placement_group = message.placement_group
            elif group and isinstance(message, CheckIn):
                group.actors[rank] = message.actor
        return envelopes, heartbeats

    def first_dead(self, generation: int) -> tuple[int, str] | None:
        # Every actor has this method, and a Train worker has no public one that does nothing.
        calls = {actor.__ray_ready__.remote(): rank for rank, actor in self._groups[generation].actors.items()}
        answered = ray.wait(list(calls), num_returns=len(calls), timeout=1.0)[0] if calls else []
        causes = {}
        for call in answered:
            try:
                ray.get(call)
            except (ActorDiedError, OutOfMemoryError) as error:
                causes[calls[call]] = str(error)
            except RayError:
                causes[calls[call]] = ""
        return first_casualty(causes)

    def end(self, generation: int) -> None:
        group = self._groups.pop(generation)
        self._mailbox.close.remote(generation)
        for actor in group.actors.values():
            kill(actor)
        # This also ends the workers that have yet to check in, and lets the autoscaler take the nodes back.
        if group.placement_group is not None:
            with suppress(RayError, TimeoutError):
                remove_placement_group(group.placement_group)


def first_casualty(causes: Mapping[int, str]) -> tuple[int, str] | None:
    """The rank that died by itself, from Ray's word on each death. Ray Train kills the others once one has died.

    A cause is empty where the connection broke just now, so such a worker is likely to be one of those others.
    """
    own = [(rank, cause) for rank, cause in causes.items() if "`ray.kill`" not in cause and "INTENDED_" not in cause]
    return min(own, key=lambda death: (not death[1], death[0]), default=None)


def _result(call: Any) -> Any:
    try:
        return ray.get(call)
    except RayError as error:
        raise LauncherLost(str(error)) from None
