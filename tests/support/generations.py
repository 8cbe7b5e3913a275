"""Processes that serve one generation after another, with the test as their driver."""

import os
import signal
import sys
import threading
import traceback
from contextlib import contextmanager

import cloudpickle
import torch

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.cluster.worker.reuse.preparation import Preparation
from elastic_fsdp.cluster.worker.reuse.process_group import Membership, ProcessGroups, open_store
from elastic_fsdp.distributed.dtensor import gathered
from elastic_fsdp.storage import Storage
from tests.support.engines import save
from tests.support.ranks import _CONTEXT
from tests.support.stepper import Stepper

HOST = "127.0.0.1"


class Served:
    """What a member's process keeps. Each function that the test sends gets it as its first argument."""

    def __init__(self):
        self.groups = ProcessGroups()
        self.preparation = None
        self.engine = None

    def load(self, job, model=True):
        self.preparation = Preparation(lambda: cloudpickle.loads(job), "cpu")
        self.prepare(model)

    def prepare(self, model=True):
        self.preparation.prepare(model=model, local_world=1)

    def start(self, membership, source=None):
        self.groups.join(membership, "cpu")
        self.engine = Stepper.prepared(
            self.preparation,
            "cpu",
            restores_all=source is not None,
            local_rank=membership.rank,
            local_world=membership.world,
        )
        self.engine.restore(Checkpoint.open(Storage(str(source)))) if source else self.engine.initialize()

    def train(self, until, directory=None):
        while self.engine.step < until:
            self.engine.train_step(tuple, lambda: None)
        if directory:
            save(self.engine, directory)
        return {name: gathered(value.detach()) for name, value in self.engine.model.state_dict().items()}

    def end(self):
        if self.engine:
            self.engine.close()
        self.engine = None
        self.groups.leave()
        return self.preparation and self.preparation.release()


class Member:
    def __init__(self):
        self._calls, calls = _CONTEXT.Pipe()
        interrupts, self._interrupts = _CONTEXT.Pipe(duplex=False)
        self.process = _CONTEXT.Process(target=_serve, args=(calls, interrupts, dict(os.environ)))
        self.process.start()
        calls.close()
        interrupts.close()

    def send(self, function, *args):
        self._calls.send_bytes(cloudpickle.dumps((function, args)))

    def is_done(self, seconds):
        return self._calls.poll(seconds)

    def outcome(self):
        """Whether the call succeeded, and its result or its traceback."""
        assert self.is_done(240), "the call did not finish in time"
        return cloudpickle.loads(self._calls.recv_bytes())

    def result(self):
        succeeded, result = self.outcome()
        assert succeeded, result
        return result

    def error(self):
        succeeded, result = self.outcome()
        assert not succeeded, "the call did not fail"
        return result

    def call(self, function, *args):
        self.send(function, *args)
        return self.result()

    def interrupt(self):
        self._interrupts.send(None)

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def kill(self):
        self.process.kill()
        self.process.join()


@contextmanager
def members(count):
    started = [Member() for _ in range(count)]
    try:
        yield started
    finally:
        for member in started:
            member.kill()


def on_all(group, function, *args):
    for member in group:
        member.send(function, *args)
    return [member.result() for member in group]


def place(store, rank, world):
    return Membership(HOST, store.port, rank, world, rank, world, 0)


def form(group, function=Served.start, *args):
    """Call `function` with each member's place in a new generation. Keep the store that is returned."""
    store = open_store(HOST)
    for rank, member in enumerate(group):
        member.send(function, place(store, rank, len(group)), *args)
    for member in group:
        member.result()
    return store


def _serve(calls, interrupts, environment):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    served = Served()

    def listen():
        while True:
            interrupts.recv()
            served.groups.interrupt()

    threading.Thread(target=listen, daemon=True).start()
    while True:
        function, args = cloudpickle.loads(calls.recv_bytes())
        try:
            reply = (True, function(served, *args))
        except Exception:
            reply = (False, traceback.format_exc())
        calls.send_bytes(cloudpickle.dumps(reply))
