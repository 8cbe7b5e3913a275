import os

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from elastic_fsdp.observe import batching, tensorboard
from elastic_fsdp.observe.tensorboard import TensorBoardWriter
from elastic_fsdp.storage import Storage
from tests.support.jobs import wait_for
from tests.support.scripts import Script


def curve(reader, tag):
    reader.Reload()
    points = reader.Tensors(tag) if tag in reader.Tags()["tensors"] else []
    return [(point.step, point.tensor_proto.float_val[0]) for point in points]


def test_tensorboard_reads_one_whole_curve_across_restarts_and_drivers(location, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "FILE_BYTES", 1000)
    monkeypatch.setattr(batching, "BATCH", 3)
    storage = Storage(location)
    first, second = (TensorBoardWriter(storage, name) for name in ("00000001-ff", "00000009-00"))
    run = Script(first).resume(1).train(10, loss=1.0).evaluate(1, loss=7.0).crash(1)
    run.resume(1, 6, cause="crash").train(10, loss=2.0).evaluate(1, loss=8.0)
    first.close(30)
    Script(second, at=100, step=12).resume(1).train(8, loss=3.0).evaluate(1, loss=9.0)
    second.close(30)
    for name in storage.list("tensorboard/"):
        Storage(tmp_path / "copy").put(name, [storage.get(name)])
    reader = EventAccumulator(str(tmp_path / "copy" / "tensorboard"))
    assert curve(reader, "train/loss") == list(enumerate([1.0] * 6 + [2.0] * 6 + [3.0] * 8, 1))
    assert curve(reader, "eval/loss") == [(20, 9.0)]
    assert curve(reader, "speed/samples_per_second")[-1] == (20, pytest.approx(8))


def test_a_checkpoint_brings_the_curve_to_a_reader_that_holds_the_file_open(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "LOCAL_SECONDS", 3600)
    writer = TensorBoardWriter(Storage(tmp_path), "00000001-ff")
    run = Script(writer).resume(1).train(3).checkpoint()
    [path] = wait_for(lambda: list(tmp_path.glob("tensorboard/*")), "the file", 30)
    with path.open("rb") as file:
        run.train(1, later=1.0).checkpoint()
        wait_for(lambda: b"train/later" in os.pread(file.fileno(), 2**20, 0), "the next step", 30)
    writer.close(30)
