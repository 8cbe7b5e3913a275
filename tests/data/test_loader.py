import dataclasses
import logging
import multiprocessing
import os
import random
import signal
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
import torch

from elastic_fsdp.config import Config
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import DataError, RecipeError


class Samples:
    def __init__(self, fetch, length=23):
        self.fetch, self.length = fetch, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.fetch(index)


def draws():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


AUGMENTED = Samples(lambda index: torch.tensor([index, *draws()], dtype=torch.float64))


@pytest.fixture
def make():
    loaders = []

    def make(dataset=AUGMENTED, *, collate=None, rank=0, world=1, processes=1, **changes):
        settings = {"seed": 3, "global_batch": 10, "micro_batch": 4, "loaders": processes, **changes}
        loaders.append(Loader(dataset, collate, Config(run="unused", steps=1, **settings), rank=rank, world=world))
        return loaders[-1]

    yield make
    for loader in loaders:
        loader.close()


def step_of(*loaders):
    """The real micro-batches of the next step, over all ranks."""
    ranks = [list(loader.next_step()) for loader in loaders]
    assert len({len(batches) for batches in ranks}) == 1
    dealt = [batch for batches in zip(*ranks, strict=True) for batch in batches]
    real = [batch for batch in dealt if batch.index is not None]
    assert [batch.index for batch in dealt[: len(real)]] == list(range(len(real)))
    assert all(batch.size == len(batch.batch) > 0 for batch in dealt)
    return [batch.batch.tolist() for batch in real]


@pytest.mark.parametrize(("world", "processes"), [(1, 1), (1, 3), (2, 0), (3, 1), (5, 0)])
def test_steps_are_the_same_with_any_ranks_and_processes(make, world, processes):
    reference = make(processes=0)
    loaders = [make(rank=rank, world=world, processes=processes) for rank in range(world)]
    steps = [step_of(*loaders) for _ in range(5)]
    assert steps == [step_of(reference) for _ in range(5)]
    assert [len(batch) for batch in steps[0]] == [4, 4, 2]
    samples = [sample for step in steps for batch in step for sample in batch]
    assert sorted(sample[0] for sample in samples[23:46]) == list(range(23))
    assert len({draw for sample in samples for draw in sample[1:]}) == 3 * len(samples)


@pytest.mark.parametrize("processes", [0, 2])
def test_seeking_back_repeats_the_steps(make, processes):
    loader = make(processes=processes)
    step_of(loader)
    position = loader.position
    expected = [step_of(loader), step_of(loader)]
    loader.seek(9, Position(90))
    loader.seek(1, position)
    assert [step_of(loader), step_of(loader)] == expected
    assert loader.position == Position(30)


@pytest.mark.parametrize("processes", [0, 1])
def test_a_step_that_is_dropped_half_way_does_not_shift_the_next(make, processes):
    loader, reference = make(processes=processes), make(processes=0)
    next(iter(loader.next_step()))
    step_of(reference)
    assert step_of(loader) == step_of(reference)


def test_skipped_ranges_are_left_out(make):
    loader = make(range(100), shuffle=False, global_batch=4)
    loader.seek(0, Position().skip(2, 7))
    assert [step_of(loader), step_of(loader)] == [[[0, 1, 7, 8]], [[9, 10, 11, 12]]]


@pytest.mark.parametrize("processes", [0, 1])
def test_fetching_leaves_the_workers_generators_alone(make, processes):
    seed_all(1, 2, 3, "forward")
    expected = draws()
    seed_all(1, 2, 3, "forward")
    step_of(make(processes=processes))
    assert draws() == expected


def test_each_part_of_the_key_changes_every_generator():
    seen = []
    for key in [(1, 2, 3, "a"), (0, 2, 3, "a"), (1, 3, 2, "a"), (1, 2, 4, "a"), (1, 2, 3, "b")]:
        seed_all(*key)
        seen += draws()
    assert len(set(seen)) == 15


@pytest.mark.gpu
def test_the_current_gpu_is_seeded():
    torch.cuda.init()
    seen = []
    for step in (1, 2, 1):
        seed_all(0, step, 0, "forward")
        seen.append(torch.rand((), device="cuda").item())
    assert seen[0] == seen[2] != seen[1]


@pytest.mark.parametrize("world", [1, 4, 7])
def test_evaluation_is_one_ordered_pass(make, world):
    def one_pass(world):
        ranks = [make(rank=rank, world=world, processes=0).eval_batches(AUGMENTED) for rank in range(world)]
        assert {(batches.count, batches.samples) for batches in ranks} == {(6, 23)}
        dealt = [batch for batches in zip(*ranks, strict=True) for batch in batches]
        return torch.cat([batch.batch for batch in dealt if batch.index is not None])

    samples = one_pass(world)
    assert samples[:, 0].tolist() == list(range(23))
    assert torch.equal(samples, one_pass(1))


def test_batches_of_any_kind_arrive_unchanged(make):
    @dataclasses.dataclass
    class Batch:
        tensors: list
        rest: dict

    base = torch.arange(2.0**20)
    tensors = [
        base,
        base[5:9],
        base[::1000],
        base[:24].view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        base[:3].bfloat16(),
        base[:3] > 0,
        base[:1].expand(3),
        torch.tensor(7),
        torch.empty(0, 3),
    ]
    loader = make(collate=lambda _: Batch(tensors, {"array": np.arange(3), "text": ["é", None]}))
    batch = next(iter(loader.next_step())).batch
    assert type(batch) is Batch
    torch.testing.assert_close(batch.tensors, tensors, rtol=0, atol=0)
    assert batch.tensors[3].is_contiguous(memory_format=torch.channels_last)
    assert batch.tensors[1].untyped_storage().nbytes() == 16
    assert (batch.rest["array"].tolist(), batch.rest["text"]) == ([0, 1, 2], ["é", None])


def test_a_batch_is_not_built_in_shared_memory(make):
    loader = make(collate=lambda samples: torch.utils.data.default_collate(samples).is_shared())
    assert [micro.batch for micro in loader.next_step()] == [False] * 3


def test_large_batches_arrive_whole_while_the_processes_run_ahead(make):
    loader = make(
        Samples(lambda index: torch.full([100_000 + index], index)), micro_batch=1, shuffle=False, processes=2
    )
    for index, micro in enumerate([*loader.next_step(), *loader.next_step()]):
        assert torch.equal(micro.batch, torch.full([1, 100_000 + index], index))


@pytest.mark.skipif(not psutil.LINUX, reason="it is about glibc")
def test_the_processes_do_not_inherit_the_memory_that_an_earlier_model_has_freed(make):
    blocks = [np.ones(2**16, np.uint8) for _ in range(4096)]  # 256 MiB, in pieces that come from the heap.
    held = psutil.Process().memory_info()
    blocks = blocks[::64]  # What lives on between them keeps the heap from shrinking.
    loader = make(Samples(lambda _: psutil.Process().memory_info()), collate=lambda samples: tuple(samples[0]))
    rss, _, shared, *_ = next(iter(loader.next_step())).batch
    assert rss - shared < held.rss - held.shared - 2**27


def test_a_dataset_may_start_processes_of_its_own(make):
    def exit_status_of_a_child(index):
        child = multiprocessing.get_context("fork").Process(target=os._exit, args=(index,))
        child.start()
        child.join()
        return child.exitcode

    assert step_of(make(Samples(exit_status_of_a_child), shuffle=False))[0] == [0, 1, 2, 3]


def test_a_batch_that_cannot_be_sent_is_an_error(make):
    with pytest.raises(RecipeError, match=r"cannot be sent.*loaders=0"):
        step_of(make(collate=lambda _: threading.Lock()))


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("place", ["dataset", "collate"])
@pytest.mark.parametrize("error", [KeyError("no label"), Awkward("no label", "no image")])
def test_a_users_exception_comes_back_with_its_traceback(make, processes, place, error):
    def users_function(_):
        raise error

    changes = {"dataset": Samples(users_function)} if place == "dataset" else {"collate": users_function}
    with pytest.raises(KeyError if isinstance(error, KeyError) else Exception, match="no label") as caught:
        step_of(make(processes=processes, shuffle=False, **changes))
    text = "".join(traceback.format_exception(caught.value))
    assert "in users_function" in text
    assert "samples [0, 1, 2, 3]" in text


def test_warnings_of_a_prefetch_process_reach_the_worker(make, caplog):
    step_of(
        make(
            Samples(lambda index: logging.getLogger("elastic_fsdp").warning("at %d", index) or 0),
            shuffle=False,
        )
    )
    assert all(f"at {index}" in caplog.messages for index in range(10))


def test_a_warning_arrives_while_its_prefetch_process_is_still_at_work(make, tmp_path):
    log, heard = logging.getLogger("elastic_fsdp"), tmp_path / "heard"

    def waits_to_be_heard(index):
        log.warning("this will take a while")
        deadline = time.monotonic() + 20
        while not heard.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return index

    handler = logging.Handler()
    handler.emit = lambda record: heard.touch()
    log.addHandler(handler)
    try:
        step_of(make(Samples(waits_to_be_heard)))
    finally:
        log.removeHandler(handler)


def test_a_dead_prefetch_process_is_an_error(make):
    loader = make(Samples(lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    for _ in range(2):
        with pytest.raises(DataError, match="killed by signal 9") as caught:
            step_of(loader)
    assert caught.value.retryable


def test_a_dead_prefetch_process_is_noticed_where_sigchld_is_ignored(make):
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(DataError, match="prefetches data ended"):
            step_of(make(Samples(lambda _: os.kill(os.getpid(), signal.SIGKILL))))
    finally:
        signal.signal(signal.SIGCHLD, previous)


def test_a_worker_can_exit_without_closing_a_busy_loader(make):
    def worker():
        fetching = multiprocessing.Event()
        make(Samples(lambda _: fetching.set() or time.sleep(600))).seek(0, Position())
        fetching.wait()

    parent = multiprocessing.get_context("fork").Process(target=worker)
    parent.start()
    parent.join(30)
    exitcode = parent.exitcode
    parent.kill()
    assert exitcode == 0


def test_the_processes_outlive_the_thread_that_built_them_and_end_on_close(make):
    built = []
    thread = threading.Thread(target=lambda: built.append(make(Samples(lambda _: os.getpid()), processes=2)))
    thread.start()
    thread.join()
    pids = {batch[0] for batch in step_of(built[0])}
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    assert {batch[0] for _ in range(6) for batch in step_of(built[0])} == pids
    built[0].close()
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_busy_processes_die_with_a_killed_parent_and_use_no_shared_memory(make):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def stuck(_):
        sender.send(os.getpid())
        return sum(range(10**15))  # never lets go of the interpreter lock

    def worker():
        make(Samples(stuck), processes=2).seek(0, Position())
        time.sleep(600)

    parent = multiprocessing.get_context("fork").Process(target=worker)
    parent.start()
    sender.close()
    try:
        children = [psutil.Process(receiver.recv()) for _ in range(2)]
        if psutil.LINUX:
            inherited = {area.path for area in psutil.Process().memory_maps()}
            areas = {area.path for child in children for area in child.memory_maps()} - inherited
            # The queues' semaphores are there, a page each, but no data is.
            assert not [path for path in areas if path.startswith("/dev/shm") and "/sem." not in path]
    finally:
        parent.kill()
        parent.join()
    # The pipe stands for the worker's sockets: it ends only when every copy has been closed.
    assert receiver.poll(30)
    with pytest.raises(EOFError):
        receiver.recv()
