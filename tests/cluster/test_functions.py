"""Training functions under a real driver: in this process, and the examples on a cluster."""

import functools
import math
import os
import re
import signal
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from elastic_fsdp import Config, ElasticTrainer, ParquetDataset, Recipe, load_full
from elastic_fsdp.errors import ResumeMismatch
from elastic_fsdp.training.job import current_job
from examples import clip, distill, gan
from tests.support.clip import plain_clip
from tests.support.cluster import ROOT, cluster
from tests.support.engines import Net, adamw, mse, samples
from tests.support.in_process import Killed, fit, of_kind
from tests.support.lightning_oracle import fit_with_lightning
from tests.support.plain_job import PlainJob

SMALL = {"global_batch": 4, "micro_batch": 2}


def train(job, data=samples, bad=(), at_end=None):
    model = job.shard(Net())
    job.track(optimizer=(optimizer := adamw(model)), seen=(seen := {"steps": 0}))
    for step in job.steps(data()):
        for batch in step:
            step.backward(mse(model, batch) * (math.nan if int(batch["id"][0]) in bad else 1))
        optimizer.step()
        optimizer.zero_grad()
        seen["steps"] += 1
    job.log(seen)
    if at_end:
        at_end()


def assert_same_weights(one, other):
    torch.testing.assert_close(load_full(one)["model"], load_full(other)["model"], rtol=0, atol=0)


def test_a_rollback_calls_the_function_again_and_takes_back_what_it_tracks(tmp_path):
    settings = SMALL | {"steps": 10, "shuffle": False, "checkpoint_every": 2}
    events = fit(tmp_path / "a", functools.partial(train, data=lambda: samples(80), bad=range(8, 28)), **settings)
    assert of_kind(events, "rollback", "bad_step") == [3]
    assert of_kind(events, "evaluation", "metrics") == [{"eval/steps": 10.0}]
    fit(tmp_path / "b", functools.partial(train, data=lambda: samples(80)[:8] + samples(80)[28:]), **settings)
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def test_the_run_is_finished_only_once_the_code_after_the_loop_has_run(tmp_path):
    ends = []

    def at_end():
        ends.append(None)
        if len(ends) == 1:
            raise Killed

    for _ in range(3):
        fit(tmp_path, functools.partial(train, at_end=at_end), steps=4, checkpoint_every=2, **SMALL)
    assert len(ends) == 2 and load_full(tmp_path)["step"] == 4


def test_a_resume_refuses_files_that_have_changed_and_takes_new_ones_if_allowed(tmp_path):
    def write(name):
        rows = [{key: value.tolist() if key != "id" else value for key, value in row.items()} for row in samples(8)]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data" / name)

    def function(job):
        model = job.shard(Net())
        for step in job.steps(ParquetDataset(str(tmp_path / "data"))):
            for batch in step:
                step.backward(model(torch.ones(5)).sum() * batch["id"].float().mean())

    (tmp_path / "data").mkdir()
    write("a.parquet")
    fit(tmp_path / "run", function, steps=1, **SMALL)
    write("b.parquet")
    with pytest.raises(ResumeMismatch, match="--allow-changes data"):
        fit(tmp_path / "run", function, steps=2, **SMALL)
    events = fit(tmp_path / "run", function, steps=2, allow_changes=["data"], **SMALL)
    assert any("resuming with changed data" in event.message for event in events)
    assert of_kind(fit(tmp_path / "run", function, steps=3, **SMALL), "step") == [3]


def test_the_function_on_the_page_trains(tmp_path):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "loop.md").read_text(), re.DOTALL)
    names = {"torch": torch, "F": torch.nn.functional, "Net": Net, "data": samples(), "held_out": samples(5)}
    exec(code, names)
    events = fit(tmp_path, names["train"], steps=4, eval_every=2, keep_best="loss", **SMALL)
    assert of_kind(events, "evaluation") == [2, 4]


@pytest.fixture(scope="module")
def nodes():
    with cluster() as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", started.address)
        for _ in range(3):
            started.add_node()
        yield started


def die_once(marker, *_):
    if (current_job().step, current_job().rank) == (4, 1) and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def mortal_function(job, function, marker):
    import ray.train

    def steps(*args, real=job.steps, **kwargs):
        for step in real(*args, **kwargs):
            die_once(marker)
            yield step

    job.steps = steps
    if job.rank == 0:
        ray.train.report({})  # Ray's own would wait for the others.
    function(job)


def mortal_model(factory, marker):
    model = factory()
    model.stem.register_forward_pre_hook(functools.partial(die_once, marker))
    return model


def mortal(program, marker):
    """The same training, in which rank 1 dies at step 5, once."""
    if isinstance(program, Recipe):
        return replace(program, model=functools.partial(mortal_model, program.model, marker))
    return functools.partial(mortal_function, function=program, marker=marker)


def example(name):
    """The program, and a function from the settings to the weights of its plain form."""
    if name == "lightning":
        from examples.lightning_module import Classifier, Spirals, spirals

        parts = (lambda: Classifier(32, 1e-2), lambda: Spirals(72))
        return spirals(points=72), lambda config: fit_with_lightning(*parts, config).weights
    if name == "clip":
        return clip.train, lambda config: plain_clip(config).weights
    function = {"gan": gan.train, "distillation": distill.train}[name]
    return function, lambda config: PlainJob(function, config).weights


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["gan", "distillation", "lightning", "clip"])
def test_an_example_is_killed_and_resized_and_ends_as_its_plain_loop(nodes, tmp_path, name):
    program, plain = example(name)
    settings = {"steps": 12, "global_batch": 24, "micro_batch": 4, "device": "cpu", "shuffle": name != "lightning"}
    events = []
    for changes in ({"workers": 2, "steps": 8}, {"workers": 3}):
        config = Config(run=tmp_path / "run", snapshot_every=1, standby=False, **settings | changes)
        ElasticTrainer(mortal(program, tmp_path / "killed"), config, on_event=events.append).fit()
    resumes = [(event.data["workers"], event.data["source"]) for event in events if event.kind == "resume"]
    assert resumes == [(2, "new"), (2, "snapshot"), (3, "checkpoint")]
    said = "\n".join(event.message for event in events if event.kind == "notice")
    assert ("report does nothing here" in said) == (name != "lightning") and "holds on to" not in said

    ElasticTrainer(program, Config(run=tmp_path / "undisturbed", in_process=True, **settings)).fit()
    assert_same_weights(tmp_path / "run", tmp_path / "undisturbed")
    torch.testing.assert_close(load_full(tmp_path / "run")["model"], dict(plain(config)), atol=1e-5, rtol=0)
