"""Text and images, from the call in the user's code to the report."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.storage import Storage
from tests.observe.test_media import figures
from tests.support import workload
from tests.support.in_process import fit, kill_at, of_kind


def logging_everywhere(job, in_a_pass=False):
    model = job.shard(workload.Model(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job.track(optimizer=optimizer)
    job.log_text("before", "the prompt")

    def evaluate():
        job.log_image("evaluation", torch.full((2, 3), job.step / 255))

    for step in job.steps(workload.Counting(), evaluate=evaluate):
        job.log_text("early", f"in {step.number}")
        for batch in step:
            if in_a_pass:
                job.log_text("batch", "text")
            step.backward(workload.loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        job.log_text("late", [f"in {step.number}", "<b>"])
        if step.number == 4:
            break
    job.log_text("after", "done")


def test_what_a_loop_logs_reaches_the_report_once_across_a_kill(tmp_path, cli):
    run, settings = str(tmp_path / "run"), {"steps": 4, "eval_every": 2, "checkpoint_every": 2}
    first = fit(run, logging_everywhere, kill_at("checkpoint", step=2), **settings)
    second = fit(run, logging_everywhere, **settings)
    assert "before" in of_kind(first, "text", "name") and "before" not in of_kind(second, "text", "name")

    shown = [
        (caption, np.asarray(Image.open(io.BytesIO(content))).tolist() if isinstance(content, bytes) else content)
        for caption, content in figures(cli, run, tmp_path)
    ]
    assert shown == [
        *((f"step {n}", [[n] * 3] * 2) for n in (4, 2)),
        ("step 4", ["done"]),
        ("step 0", ["the prompt"]),
        *((f"step {n}", [f"in {n}"]) for n in (4, 3, 2)),
        *((f"step {n}", [f"in {n}", "<b>"]) for n in (4, 3, 2)),
    ]
    assert len(Storage(run).list("media/")) == 12


def test_a_recipes_evaluation_logs_under_each_sets_name(tmp_path, cli):
    def evaluate(model, data, job):
        job.log_text("samples", job.collect(data, list))

    sets = {"a": ["one", "two", "three"], "b": ["four"]}
    recipe = replace(workload.recipe(), eval_data=lambda: sets, evaluate=evaluate)
    assert of_kind(fit(tmp_path / "run", recipe, steps=1), "text", "name") == ["a/samples", "b/samples"]
    assert figures(cli, tmp_path / "run", tmp_path) == [("step 1", sets["a"]), ("step 1", sets["b"])]


def test_logging_in_a_micro_batch_is_refused(tmp_path):
    with pytest.raises(RecipeError, match=r"job\.log_text inside a micro-batch"):
        fit(str(tmp_path), lambda job: logging_everywhere(job, in_a_pass=True), steps=1)
