"""A worker on Ray: its process, its GPU and its snapshots."""

import gc
import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed.checkpoint  # DTensor would import it in the first restore, inside a pause

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.io.writer import Staged
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.console import forward_output
from elastic_fsdp.cluster.worker.failure_report import describe_exception
from elastic_fsdp.cluster.worker.life import Worker
from elastic_fsdp.cluster.worker.link import Link
from elastic_fsdp.cluster.worker.snapshot_client import NoRoom, SlotReader, send_snapshot
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.mesh import world_size
from elastic_fsdp.distributed.torch_settings import apply_settings
from elastic_fsdp.errors import ConfigError, RecipeError
from elastic_fsdp.recipe import Recipe

_PREDECESSOR_TIMEOUT = 120.0


def run_worker(mailbox: Any, generation: int, device_type: str, threads: int, watch_preemption: bool) -> None:
    """Run one rank. Never returns: the driver ends this process, or the link does once the driver has gone."""
    link = Link(mailbox, generation, ray.train.get_context().get_world_rank())
    link.control.send(messages.CheckIn(ray.get_runtime_context().get_node_id(), os.getpid(), link.actor))
    setup = worker = None
    try:
        setup = ray.get(mailbox.setup.remote())
        os.environ.update(setup.environment)
        if os.path.isdir(setup.directory):
            os.chdir(setup.directory)
        sys.path += [entry for entry in setup.import_path if entry not in sys.path]
        gc.freeze()  # the imports live for ever
        gc.enable()  # the backend had turned it off for them
        forward_output(link.control.send, printed=setup.forward_output)
        torch.set_num_threads(threads)
        apply_settings(setup.torch_settings)
        if watch_preemption:
            threading.Thread(target=_watch_preemption, args=(link,), daemon=True).start()
        worker = _RayWorker(link, setup.job, device_type)
        # Ray has every process collect garbage every ten seconds while a slot is pending. Keep that short.
        gc.collect()
        gc.freeze()
        link.listen(worker.obey)
        worker.run()
    except BaseException as error:
        report = describe_exception(error)
    link.control.send(report)
    go = worker.go if worker else None
    in_first_step = link.control.activity[0] in ("boot", "restore", "warm-up") and not (go and go.start_index)
    link.control.enter("idle")
    if setup and report.signature and in_first_step and world_size() == 1:
        # With no other rank to show whether the error repeats, try once more here, which is quicker than a boot.
        if worker:
            worker.close()
        try:
            _rehearse(link, setup.job, device_type, go)
        except BaseException as error:
            link.control.send(describe_exception(error))
    # Exiting would bury this cause under the other ranks' collective errors.
    threading.Event().wait()


def _rehearse(link: Link, job: bytes, device_type: str, go: messages.Go | None) -> None:
    """Do all that leads up to the end of the first step, and report none of it."""
    worker = _RayWorker(link, job, device_type)
    if go:
        worker.restore(go)
        worker.engine.train_step(tuple, lambda: None)


def device_index(gpu: str, environment: Mapping[str, str]) -> int:
    """Where a slot's GPU stands among those that a worker sees. Workers hold no GPU, so they see the node's."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return int(gpu)
    names = [name.strip() for name in visible.split(",")]
    if gpu not in names:
        raise ConfigError(
            f"this worker's slot holds GPU {gpu}, but the worker sees CUDA_VISIBLE_DEVICES={visible!r}; do not set "
            "that variable in the job's runtime_env, and leave RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO at 0"
        )
    return names.index(gpu)


class _RayWorker(Worker):
    def __init__(self, link: Link, job: bytes, device_type: str) -> None:
        context = ray.train.get_context()
        self.link = link
        self.local_world = context.get_local_world_size()
        self.replicas: dict[int, Any] = {}
        super().__init__(
            *_unpack(job), link.control, device_type, local_rank=context.get_local_rank(), local_world=self.local_world
        )

    def obey(self, order: messages.Order) -> None:
        if isinstance(order, messages.Go | messages.HaltOrder):
            self.replicas = {id_: order.slots[id_] for id_ in order.replicas[self.rank]} if order.replicas else {}
            self.saver.keep_snapshot = self._keep_snapshot if self.replicas else None
        super().obey(order)

    def _take_device(self, go: messages.Go) -> torch.device:
        gpu = go.gpus[self.rank]
        index = 0 if gpu is None else device_index(gpu, os.environ)
        if self.device_type == "cpu":
            return torch.device("cpu")
        deadline = time.monotonic() + _PREDECESSOR_TIMEOUT
        for pid in go.predecessors.get(ray.get_runtime_context().get_node_id(), ()):
            while psutil.pid_exists(pid) and time.monotonic() < deadline:
                time.sleep(0.02)
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
        self.link.memory = lambda: torch.cuda.max_memory_reserved(device)
        return device

    def _open(self, go: messages.Go) -> Checkpoint | None:
        if not isinstance(go.source, messages.FromSnapshot):
            return super()._open(go)
        store = SlotReader(go.source, go.slots, go.slot_of_rank[self.rank])
        return Checkpoint(store, pickle.loads(go.source.manifest))

    def _keep_snapshot(self, staged: Staged, step: int, metrics: dict[str, float], blocked: float) -> None:
        assert self.go
        snapshot = messages.SnapshotId(self.go.start_index, step)
        try:
            replicas = send_snapshot(staged, snapshot, self.rank, self.replicas, self.local_world)
        except NoRoom as error:
            self.saver.keep_snapshot = None
            self.control.send(messages.Snapshotted(step, (), metrics, blocked, no_room=str(error)))
        else:
            self.control.send(messages.Snapshotted(step, replicas, metrics, blocked))


def _unpack(job: bytes) -> tuple[Recipe, Config]:
    try:
        return pickle.loads(job)
    except ModuleNotFoundError as error:
        raise RecipeError(
            f"the recipe needs the module {error.name}, which a worker cannot import; install it on every node, or "
            "send it along with `ray job submit --working-dir`"
        ) from None


def _watch_preemption(link: Link) -> None:
    # The call is a barrier, so every rank keeps making it.
    while True:
        if notice := ray.train.get_preemption_info():
            seconds_left = notice.deadline_ms / 1000 - time.time() if notice.deadline_ms else math.inf
            link.control.send(messages.Preempted(dict.fromkeys(notice.preempted_node_ids, seconds_left)))
        time.sleep(1)
