"""One process serves generations of other ranks and sizes, and trains as a new process would."""

import dataclasses
import gc
import os
import sys
from collections import Counter

import cloudpickle
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from elastic_fsdp import Config
from elastic_fsdp.cluster.worker.reuse.preparation import Preparation, Spent
from elastic_fsdp.cluster.worker.reuse.rankless import watch_questions
from elastic_fsdp.training.model import factory
from elastic_fsdp.training.optim import probe
from elastic_fsdp.training.passes.compiler import compiled_graphs
from tests.support import workload
from tests.support.generations import Served, form, members, on_all
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gloo's sockets are found through /proc")

calls = Counter()  # In each member's process.
kept = []


def job(settings=None, **fields):
    config = Config(run="unused", steps=99, **(workload.SETTINGS | {"loaders": 0} | (settings or {})))
    return cloudpickle.dumps((dataclasses.replace(workload.recipe(layers=2), **fields), config))


def counted_model():
    calls["model"] += 1
    return workload.Model(16, 2)


def counted_data():
    calls["data"] += 1
    return workload.Counting()


def count_probes(_):
    original = probe.probe

    def counted(*args, **kwargs):
        calls["probe"] += 1
        return original(*args, **kwargs)

    probe.probe = counted


def counts(_):
    return dict(calls)


def alone(member, steps):
    """The weights of an undisturbed run on one rank, after which the member is idle again."""
    store = form([member])  # noqa: F841
    weights = member.call(Served.train, steps)
    assert member.call(Served.end) is None
    return weights


def generation(group, source, until, directory=None):
    store = form(group, Served.start, source)  # noqa: F841
    weights = on_all(group, Served.train, until, directory)[0]
    return weights, on_all(group, Served.end)


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def stop_in_backward(served, how):
    def stop(*_):
        os.kill(os.getpid(), how)

    served.engine.model.blocks[1].register_full_backward_pre_hook(stop)
    served.train(99)


def test_survivors_of_a_killed_and_a_frozen_peer_go_on_to_the_bit_under_other_ranks(tmp_path):
    with members(4) as (a, b, c, d):
        on_all([a, b, c, d], Served.load, job({"loaders": 1}, model=counted_model, data=counted_data), False)
        on_all([a, d], count_probes)
        store = form([a, b, c])
        on_all([a, b, c], Served.train, 2, tmp_path / "2")
        c.send(stop_in_backward, 9)
        for survivor in (a, b):
            survivor.send(Served.train, 99)
        c.process.join()
        for survivor in (a, b):
            survivor.interrupt()
            survivor.error()
        assert on_all([a, b], Served.end) == [None, None]

        d.call(Served.prepare)  # It alone has a blank model.
        store = form([d, b, a], Served.start, tmp_path / "2")
        on_all([d, b, a], Served.train, 4, tmp_path / "4")
        b.freeze()
        for survivor in (a, d):
            survivor.send(Served.train, 99)
        assert not a.is_done(0.3)
        for survivor in (a, d):
            survivor.interrupt()
            survivor.error()
        assert on_all([a, d], Served.end) == [None, None]
        del store

        on_all([a, d], Served.prepare)
        weights, reasons = generation([a, d], tmp_path / "4", 6)
        assert reasons == [None, None]
        assert a.call(counts) == {"data": 1, "model": 3, "probe": 1}
        assert d.call(counts) == {"data": 1, "model": 2}
        d.call(Served.prepare)  # A new run cannot use this model.
        assert_same(weights, alone(d, 6))


def test_factories_that_call_collectives_run_in_each_generation_on_old_and_new_processes(tmp_path):
    def data():
        if os.environ.get("RANK", "0") == "0":
            (tmp_path / "downloaded").touch()
        dist.barrier()
        return counted_data()

    def model():
        try:
            if dist.is_initialized():
                dist.barrier(dist.new_group())
        except Exception:
            pass
        return counted_model()

    with members(3) as (a, b, c):
        on_all([a, b], Served.load, job(model=model, data=data))
        assert a.call(counts) == {} and not (tmp_path / "downloaded").exists()
        assert generation([a, b], None, 2, tmp_path / "2")[1] == [None, None]
        c.call(Served.load, job(model=model, data=data), False)
        weights, reasons = generation([c, a], tmp_path / "2", 4)
        assert reasons == [None, None]
        assert a.call(counts) == {"data": 2, "model": 2}
        assert_same(weights, alone(b, 4))


def test_a_module_that_reads_its_rank_on_import_gets_it_and_serves_once(tmp_path):
    (tmp_path / "helper.py").write_text("import os\n\nRANK = int(os.getenv('RANK', -1))\n")
    pickled = job()

    def load(served):
        def load_job():
            import helper  # noqa: F401

            return cloudpickle.loads(pickled)

        sys.path.append(str(tmp_path))
        served.preparation = Preparation(load_job, "cpu")
        served.prepare(model=False)

    with members(1) as [member]:
        member.call(load)
        assert generation([member], None, 1)[1] == ["helper.py:3 reads the rank on import"]
        assert member.call(lambda _: sys.modules["helper"].RANK) == 0


def test_a_line_that_torch_logs_with_the_rank_during_an_import_is_no_question(tmp_path):
    (tmp_path / "chatty.py").write_text("import logging\n\nlogging.getLogger('torch.utils').warning('deprecated')\n")

    def questions():
        asked = []
        sys.path.append(str(tmp_path))
        with watch_questions(asked.append):
            import chatty  # noqa: F401
        return asked

    assert run_ranks(1, questions) == [[]]


def test_a_captured_model_serves_one_generation_and_never_starts_a_run_blank(tmp_path):
    captured = workload.Model(16, 2)
    with members(3) as (cold, restoring, starting):
        cold.call(Served.load, job(model=lambda: captured), False)
        on_all([restoring, starting], Served.load, job(model=lambda: captured))
        store = form([cold])  # noqa: F841
        cold.call(Served.train, 1, tmp_path / "1")
        expected = cold.call(Served.train, 2)
        assert cold.call(Served.end) == "your code holds on to its model"
        weights, reasons = generation([restoring], tmp_path / "1", 2)
        assert_same(weights, expected)
        assert reasons == ["your code holds on to its model"]
        with pytest.raises(AssertionError, match=f"{Spent.__name__}: your code holds on to its model"):
            form([starting])


def keep(value):
    kept.append(value)
    return value


def hooking_model():
    nn.modules.module.register_module_forward_hook(lambda *_: None)
    return counted_model()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"extras": lambda model: {"witness": keep(workload.Witness())}}, "holds on to its extras"),
        ({"model": lambda: keep(dist.new_group()) and counted_model()}, "holds on to its process group"),
        ({"model": hooking_model}, "has changed torch's global hooks"),
    ],
)
def test_what_a_generation_leaves_behind_is_named(fields, reason):
    with members(1) as [member]:
        member.call(Served.load, job(**fields), False)
        assert generation([member], None, 1)[1] == [f"your code {reason}"]


def scaled_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.01 / model.embedding.weight.full_tensor().std().item())


class WithUnsaved(workload.Model):
    def __init__(self):
        super().__init__(16, 2)
        self.blocks[0][1].requires_grad_(False)
        self.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("blocks.0.1.weight"))


@pytest.mark.parametrize("fields", [{"optimizer": scaled_optimizer}, {"model": lambda: WithUnsaved()}])
def test_a_model_is_not_left_blank_where_its_first_values_matter(tmp_path, fields):
    with members(1) as [member]:
        member.call(Served.load, job(**fields), False)
        generation([member], None, 1, tmp_path / "1")
        member.call(Served.prepare)
        weights, reasons = generation([member], tmp_path / "1", 2)
        assert reasons == [None]
        assert_same(weights, alone(member, 2))


def small_llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=workload.VOCABULARY, **sizes))


def fail_in(served, hook):
    def fail(*_):
        raise ZeroDivisionError

    getattr(served.engine.model.model.layers[0].mlp, hook)(fail)
    served.train(99)


def test_a_transformers_model_serves_again_after_errors_inside_its_passes(tmp_path):
    def loss(model, batch):
        return model(input_ids=batch["tokens"], labels=batch["tokens"]).loss

    with members(1) as [member]:
        member.call(Served.load, job({"activation_checkpointing": True}, model=small_llama, loss=loss), False)
        expected = alone(member, 2)
        generation([member], None, 1, tmp_path / "1")
        for hook in ("register_forward_hook", "register_full_backward_hook"):
            store = form([member], Served.start, tmp_path / "1")  # noqa: F841
            member.send(fail_in, hook)
            assert "ZeroDivisionError" in member.error()
            assert member.call(Served.end) is None
            member.call(Served.prepare)
        assert_same(generation([member], tmp_path / "1", 2)[0], expected)


def resources(_):
    process = psutil.Process()
    objects = len(gc.get_objects()) + gc.get_freeze_count()
    return process.num_threads(), process.num_fds(), objects, process.memory_info().rss


@pytest.mark.parametrize(("rounds", "loaders"), [(4, 0), pytest.param(100, 1, marks=pytest.mark.long)])
def test_threads_descriptors_and_memory_stay_flat(tmp_path, rounds, loaders):
    with members(2) as group:
        on_all(group, Served.load, job({"loaders": loaders}), False)
        generation(group, None, 1, tmp_path / "1")
        found = []
        for number in range(rounds):
            assert generation(group[:: (-1) ** number], tmp_path / "1", 2)[1] == [None, None]
            found.append(group[0].call(resources))
    threads, descriptors, objects, memory = zip(*found, strict=True)
    # A loader that has been closed frees its threads and pipes a moment later.
    assert min(threads[rounds // 2 :]) <= threads[0] + 4 * loaders
    assert min(descriptors[rounds // 2 :]) <= descriptors[0] + 4 * loaders
    assert objects[-1] - objects[rounds // 2] < 1000
    assert memory[-1] - memory[rounds // 2] < 5 * 2**20


def refuse_eager(_):
    torch._dynamo.config.recompile_limit = 2
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def local_class_model():
    class Block(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden).tanh()

    model = workload.Model(16, 0)
    model.blocks.append(Block(16, 16))
    return model


@pytest.mark.long
@pytest.mark.parametrize(("model", "reused"), [(counted_model, True), (local_class_model, False)])
def test_every_generation_runs_compiled_code(tmp_path, model, reused):
    with members(2) as group:
        on_all(group, refuse_eager)
        on_all(group, Served.load, job({"compile": True, "exact": True}, model=model), False)
        expected = alone(group[0], 2)
        generation(group, None, 1, tmp_path / "1")
        graphs = group[0].call(lambda _: compiled_graphs())
        for number in range(12):
            weights, reasons = generation(group[: 1 + number % 2], tmp_path / "1", 2)
            assert not any(reasons)
            assert_same(weights, expected)
        assert not reused or group[0].call(lambda _: compiled_graphs()) == graphs


def test_a_model_that_is_too_large_for_all_of_a_nodes_workers_at_once_is_built_ahead_in_turn():
    def prepare():
        factory.available_memory = lambda: 40_000  # The model has 5 kB.
        preparation = Preparation(lambda: (workload.recipe(), Config(run="unused", steps=1)), "cpu")
        preparation.prepare(model=True, local_world=8)
        return preparation.has_model

    with members(1) as [member]:
        assert member.call(lambda _: prepare())
