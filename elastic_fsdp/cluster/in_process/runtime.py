"""A job in the calling process."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import torch
import torch.distributed as dist

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.state.committer import Committer
from elastic_fsdp.cluster.driver.supervisor import Supervisor
from elastic_fsdp.cluster.hardware import choose_hardware
from elastic_fsdp.cluster.in_process.captured import copying_captured_modules
from elastic_fsdp.cluster.in_process.process import borrowed_process
from elastic_fsdp.cluster.in_process.slots import LocalSlots
from elastic_fsdp.cluster.in_process.worker import LocalWorker
from elastic_fsdp.cluster.interfaces import Cluster, Hardware
from elastic_fsdp.config import Config
from elastic_fsdp.data.build import bind
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.observe.event_writer import EventWriter
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.recipe import Program

# None of these changes what is trained. A loader's process would hide a breakpoint in the dataset.
_ONE_WORKER: dict[str, object] = {
    "workers": 1,
    "worker_multiple": 1,
    "shard_size": None,
    "node_labels": {},
    "standby": False,
    "snapshot_every": 0,
    "hang_timeout": None,
    "loaders": 0,
}


class InProcess:
    room = 1  # The most workers that the job can ever have.

    def __init__(self, recipe: Program, config: Config) -> None:
        if dist.is_initialized():
            raise ConfigError(
                "in_process forms its own process group, but this process already has one; start it without "
                "torchrun, or call torch.distributed.destroy_process_group() before fit"
            )
        self._recipe = recipe
        self._config = config.model_copy(update=_ONE_WORKER)
        fields = Config.model_fields
        self._unused = [
            name for name, own in _ONE_WORKER.items() if getattr(config, name) not in (own, fields[name].default)
        ]

    @contextmanager
    def connect(self, last_device: str | None, terms: Terms, bus: EventBus) -> Iterator[Hardware]:
        self._recipe = bind(self._recipe, terms)
        self._hardware = choose_hardware(self._config, torch.cuda.is_available(), last_device, lambda _: None)
        if self._unused:
            bus.notice(f"in_process trains as one worker, and does not use {', '.join(self._unused)}")
        with borrowed_process(self._hardware.device_type, self._hardware.threads):
            yield self._hardware

    def evict(self, driver: str) -> None:
        """Nothing to do: an older driver holds nothing that this one needs."""

    def publish_metrics(self, bus: EventBus, events: EventWriter, commits: Sequence[Commit]) -> Callable[[], None]:
        """Nothing to do: it is Ray's agent that serves them."""
        return lambda: None

    def supervise(
        self,
        driver: str,
        marker: str | None,
        committer: Committer,
        bus: EventBus,
        stop: threading.Event,
        kind: type[Supervisor] = Supervisor,
    ) -> Commit:
        config, device_type = self._config, self._hardware.device_type
        with (
            copying_captured_modules(self._recipe) as recipe,
            closing(LocalSlots(config.run, device_type)) as slots,
            closing(kind(config, Cluster(self._hardware, slots), committer, bus, stop)) as supervisor,
        ):
            return LocalWorker(recipe, config, device_type, slots).run(supervisor.tick)
