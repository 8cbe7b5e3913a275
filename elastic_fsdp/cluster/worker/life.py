"""The life of one worker: build, report ready, wait for the word, restore, train, and save when told."""

from typing import NoReturn

import torch

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.mesh import global_rank
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.loop import train
from elastic_fsdp.training.reports import Notice
from elastic_fsdp.training.saver import Saver


class Worker:
    """One rank of the present process group. Snapshots need slots, so the subclass in `main.py` adds them."""

    def __init__(
        self,
        recipe: Recipe,
        config: Config,
        control: Control,
        device_type: str,
        *,
        local_rank: int = 0,
        local_world: int = 1,
    ) -> None:
        self.config = config
        self.control = control
        self.device_type = device_type
        self.rank = global_rank()
        self.go: messages.Go | None = None
        self.engine = Engine(
            recipe, config, device_type, local_rank=local_rank, local_world=local_world, notify=self._notify
        )
        self.storage = Storage(config.run)
        self.storage.prepare()  # which would otherwise fall inside a pause
        paced = config.snapshot_every is None
        self.saver = Saver(self.engine, self.storage, control, paced=paced, on_cpu=device_type == "cpu")

    def run(self) -> NoReturn:
        control = self.control
        control.enter("ready")
        control.send(messages.Ready())
        control.wait_for(lambda: self.go is not None)
        go = self.go
        assert go

        control.enter("restore")
        control.send(self.restore(go))
        if isinstance(go.source, messages.FromSnapshot) and go.source.must_save:
            control.enter("save")
            self.saver.metrics = go.source.metrics
            self.saver.begin(save=True, snapshot=False)
        train(self.engine, self.config, control, self.saver)
        while True:
            self.saver.save_when_told()

    def restore(self, go: messages.Go) -> messages.Restored:
        engine = self.engine
        engine.activate(self._take_device(go))
        checkpoint = self._open(go)
        if checkpoint is None:
            engine.initialize()
        else:
            engine.restore(checkpoint)
        position = engine.loader.position
        for start, stop in go.skip:
            position = position.skip(start, stop)
        if position != engine.loader.position:
            engine.loader.seek(engine.step, position)
        return messages.Restored(engine.step, checkpoint.manifest.info.get("history") if checkpoint else None)

    def obey(self, order: messages.Order) -> None:
        match order:
            case messages.Go():
                self.go = order
                self.control.wake()
            case messages.HaltOrder():
                self.control.order_halt(urgent=order.urgent)
            case messages.StopSnapshots():
                self.saver.keep_snapshot = None
            case messages.SaveOrder():
                self.control.order_save()
            case messages.UploadAgain() if self.rank in order.ranks:
                self.saver.upload()
            case messages.Settled():
                self.control.settle(order.directory)

    def close(self) -> None:
        """End the worker's threads and processes, where its own process is to live on."""
        self.saver.close()
        self.engine.close()

    def _take_device(self, go: messages.Go) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.device_type == "cuda" else torch.device("cpu")

    def _open(self, go: messages.Go) -> Checkpoint | None:
        if go.source is None:
            return None
        assert isinstance(go.source, Commit)
        return Checkpoint.open(self.storage.child(go.source.directory), go.source.checksum)

    def _notify(self, text: str) -> None:
        if self.rank == 0:
            self.control.send(Notice(text))
