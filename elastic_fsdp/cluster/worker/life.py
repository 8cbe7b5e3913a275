"""The life of one rank in one generation: restore, train, and do as the driver says."""

from collections.abc import Callable
from contextlib import closing

import torch

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.config import Config
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.loop import train
from elastic_fsdp.training.saver import Keeper, Saver


def serve(
    engine: Engine,
    config: Config,
    device: torch.device,
    join: messages.Join,
    control: Control,
    keeper: Keeper,
    open_snapshot: Callable[[messages.FromSnapshot], Checkpoint],
) -> None:
    """Return once the rank has halted."""
    control.enter("restore")
    engine.loader.left_out = join.skip
    source = join.source
    if isinstance(source, Commit):
        history = _restore(engine, Checkpoint.open(Storage(config.run).child(source.directory), source.checksum))
    else:
        history = _restore(engine, open_snapshot(source) if source else None)
    if join.rank == 0:
        control.send(messages.Restored(engine.step, history))
    paced = config.snapshot_every is None
    with closing(Saver(engine, keeper, control, paced=paced, on_cpu=device.type == "cpu")) as saver:
        train(engine, config, control, saver, device)


def _restore(engine: Engine, checkpoint: Checkpoint | None) -> dict[str, list[object]] | None:
    if checkpoint is None:
        engine.initialize()
        return None
    engine.restore(checkpoint)
    return checkpoint.manifest.info.get("history")
