"""What a training function's step does on the device."""

import pytest

from elastic_fsdp.config import Config
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.program import run_program
from examples import distill, gan
from tests.support.cuda_stub import DEVICE, counters, on_stub


def waits_of_the_third_step(function, settings):
    waits = []

    def steps(engine):
        engine.initialize()
        for _ in range(3):
            waits.append(counters()["waits"])
            yield engine.begin_step(tuple, tuple)
            engine.end_step()
        waits.append(counters()["waits"])
        engine.evaluate()

    config = Config(run="unused", steps=3, workers=2, global_batch=256, micro_batch=64, loaders=0, **settings)
    run_program(function, Engine(config, DEVICE, notify=print), Host(steps))
    return waits[-1] - waits[-2]


@pytest.mark.parametrize(
    ("function", "settings", "walks"),
    [(distill.train, {}, 1), (distill.train, {"precision": "bf16", "weight_average": 0.9}, 1), (gan.train, {}, 2)],
)
def test_a_step_waits_for_the_device_once_for_each_walk(function, settings, walks):
    assert on_stub(waits_of_the_third_step, function, settings, world=2) == walks
