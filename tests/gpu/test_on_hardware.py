"""What the stub cannot show, since it has no values. `make gpu-check` runs these, and all others that need a GPU."""

import importlib
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from elastic_fsdp import Config, ElasticTrainer, load_full
from elastic_fsdp.cluster.worker import nccl
from elastic_fsdp.cluster.worker.failure_report import describe_exception
from elastic_fsdp.recipes import gpt, language
from tests.support.engines import config, recipe
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper

# They run on the CPU too, so that a failure on a GPU is the GPU's.
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def train(run, device, *stops, **settings):
    """The data of the step events. It runs in a process of its own, so that the tests' own never touches CUDA."""

    def jobs():
        dist.destroy_process_group()
        events = []
        for steps in stops:
            job = Config(run=run, steps=steps, device=device, in_process=True, global_batch=8, loaders=0, **settings)
            ElasticTrainer(gpt(dropout=0.1, width=32), job, on_event=events.append).fit()
        return [event.data for event in events if event.kind == "step"]

    return run_ranks(1, jobs)[0]


@devices
@pytest.mark.parametrize("settings", [{}, {"precision": "bf16", "activation_checkpointing": True}], ids=str)
def test_with_exact_a_stop_and_a_resume_give_the_bits_of_an_undisturbed_run(tmp_path, device, settings):
    settings = {"exact": True, "max_grad_norm": 1.0, **settings}
    train(tmp_path / "stopped", device, 2, 4, checkpoint_every=1, **settings)
    train(tmp_path / "whole", device, 4, **settings)
    stopped, whole = (load_full(tmp_path / name) for name in ("stopped", "whole"))
    torch.testing.assert_close(stopped["model"], whole["model"], atol=0, rtol=0)
    torch.testing.assert_close(stopped["optimizer"][0]["state"], whole["optimizer"][0]["state"], atol=0, rtol=0)


@devices
@pytest.mark.parametrize("example", ["gan", "distill", "clip"])
def test_a_function_that_is_stopped_and_resumed_gives_the_bits_of_an_undisturbed_run(tmp_path, device, example):
    def jobs():
        dist.destroy_process_group()
        settings = {"device": device, "in_process": True, "exact": True, "weight_average": 0.5, "loaders": 0}
        for name, steps in (("stopped", 2), ("stopped", 4), ("whole", 4)):
            job = Config(run=tmp_path / name, steps=steps, global_batch=64, micro_batch=32, **settings)
            ElasticTrainer(importlib.import_module(f"examples.{example}").train, job).fit()

    run_ranks(1, jobs)
    torch.testing.assert_close(*(load_full(tmp_path / name)["model"] for name in ("stopped", "whole")), atol=0, rtol=0)


@devices
def test_without_exact_a_resumed_run_agrees_up_to_rounding_and_reports_its_gpu(tmp_path, device):
    fast, exact = train(tmp_path / "a", device, 3, 6, exact=False), train(tmp_path / "b", device, 6, exact=True)
    losses = [[data["metrics"]["loss"] for data in steps] for steps in (fast, exact)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert (fast[-1]["gpu"]["flops"] > 0) if device == "cuda" else fast[-1]["gpu"] is None


@devices
def test_the_loss_in_chunks_is_one_whole_cross_entropy(device):
    def compare():
        language._LOGITS_AT_ONCE = 7 * 300
        logits = torch.randn(4, 25, 300, device=device, dtype=torch.bfloat16, requires_grad=True)
        targets = torch.randint(300, (4, 25), device=device).index_fill_(1, torch.tensor([24], device=device), -100)
        whole = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        ours, theirs = ((x, *torch.autograd.grad(x, logits)) for x in (language.token_loss(logits, targets)[0], whole))
        torch.testing.assert_close(ours, theirs)

    run_ranks(1, compare)


def report_of(loss):
    def fail():
        dist.destroy_process_group()
        nccl.configure(None)
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
        engine = Stepper(replace(recipe(), loss=loss), config(), "cuda:0", notify=print)
        engine.initialize()
        with pytest.raises(Exception) as raised:
            engine.train_step(lambda: (), lambda: None)
        return describe_exception(raised.value)

    return run_ranks(1, fail)[0]


@pytest.mark.gpu
def test_a_class_that_does_not_exist_is_laid_to_the_code():
    report = report_of(lambda model, batch: F.cross_entropy(model(batch["x"]), batch["id"] + 1))
    assert report.blame == "code" and "device-side assert" in report.summary


@pytest.mark.gpu
def test_a_pass_that_does_not_fit_says_what_helps():
    report = report_of(lambda model, batch: model(batch["x"]).sum() + torch.empty(2**40, device="cuda")[0])
    assert "ran out, with about" in report.summary and "lower micro_batch" in report.summary
