import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from elastic_fsdp.training.measure.own_work import WorkClock
from tests.support import engines
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper

PAUSE = 0.05  # For each of a rank's two micro-batches.
PATCHED = (dist.Work, dist.ProcessGroup, torch.cuda.Stream)


def slowed(place, pause):
    def at(here):
        if here == place and dist.get_rank() == 1:
            pause()

    class Data(list):
        def __getitem__(self, index):
            at("data")
            return super().__getitem__(index)

    class Extra:
        def after_step(self, step):
            at("extra")
            at("extra")

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    def loss(model, batch):
        at("loss")
        value = engines.mse(model, batch)
        value.register_hook(lambda _: at("backward"))
        return value

    return engines.recipe(data=lambda: Data(engines.samples(4)), loss=loss, extras=lambda model: {"extra": Extra()})


def start(recipe, device="cpu", **settings):
    config = engines.config(workers=2, global_batch=4, micro_batch=1, **settings)
    device = torch.device(device, dist.get_rank()) if device == "cuda" else device
    engine = Stepper(recipe, config, device, local_rank=dist.get_rank(), local_world=2, notify=print)
    engine.initialize()
    engine.train_step(tuple, lambda: None)
    return engine


def readings(engine, clock, steps):
    before = [dict(vars(owner)) for owner in PATCHED]
    for _ in range(steps):
        with clock.step():
            engine.train_step(tuple, lambda: None)
        assert [dict(vars(owner)) for owner in PATCHED] == before
        yield clock.seconds


@pytest.mark.parametrize(("exact", "places"), [(True, ("data", "loss", "backward", "extra")), (False, ("backward",))])
def test_the_rank_that_holds_up_the_step_has_the_most_own_work(exact, places):
    def measure():
        pause = functools.partial(time.sleep, PAUSE)
        cpu = torch.device("cpu")
        return {place: list(readings(start(slowed(place, pause), exact=exact), WorkClock(cpu), 3)) for place in places}

    waiting, slow = run_ranks(2, measure)
    for place in places:
        assert slow[place][:2] == waiting[place][:2] == [0.0, 0.0]
        assert slow[place][2] - waiting[place][2] > PAUSE, place


def test_compiled_code_that_waits_is_not_compiled_again_in_each_step():
    def measure():
        @torch.compile(backend="eager")
        def summed(x):
            x = x * 2
            torch.compiler.disable(dist.all_reduce)(x, async_op=True).wait()
            return x + 1

        clock, frames = WorkClock(torch.device("cpu")), []
        for _ in range(4):
            with clock.step():
                assert summed(torch.ones(1)).item() == 3
            frames.append(counters["frames"]["total"])
        return frames

    [frames] = run_ranks(1, measure)
    assert len(set(frames)) == 1


def test_a_step_that_fails_is_not_counted_and_leaves_nothing_patched():
    clock, wait = WorkClock(torch.device("cpu")), vars(dist.Work)["wait"]
    for _ in range(3):
        with pytest.raises(KeyError), clock.step():
            raise KeyError
    assert clock.seconds == 0 and vars(dist.Work)["wait"] is wait


@pytest.mark.gpu(2)
def test_on_cuda_the_rank_with_a_busy_device_has_the_most_own_work():
    def measure():
        engine = start(slowed("loss", lambda: torch.cuda._sleep(10**9)), "cuda")  # Cycles: about half a second.
        return list(readings(engine, WorkClock(torch.device("cuda", dist.get_rank())), 12))[-1]

    waiting, slow = run_ranks(2, measure, backend="cpu:gloo,cuda:nccl")
    assert slow > 2 * waiting > 0
