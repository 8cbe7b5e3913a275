"""The runs that 420819b stored, and what it did when it resumed them."""

import functools
import json
from importlib.util import find_spec
from shutil import copytree

import pytest
import torch
from safetensors.torch import load_file

from tests.release import on_420819b
from tests.release.recipes import PROGRAMS
from tests.release.recording import FIXTURES, conditions, record
from tests.support.ranks import run_ranks


class StoredRun:
    """A copy of a fixture. Its run and its data are no longer where they were written, nor next to each other."""

    def __init__(self, name, folder):
        self.name = name
        self.program = PROGRAMS[name]
        self.expected = json.loads((FIXTURES / name / "expected.json").read_text())
        self.run = copytree(FIXTURES / name / "run", folder / "moved")
        self.data = folder / "elsewhere" / "samples"
        if (FIXTURES / name / "data").exists():
            copytree(FIXTURES / name / "data", self.data)

    def recipe(self):
        if self.name == "lora" and not find_spec("peft"):
            pytest.skip("needs peft")
        return self.program.recipe(self.data)

    def go_on(self, resume, workers):
        return record(self.recipe(), self.program.config(self.run, self.program.continued_to, workers), resume)

    def changed_conditions(self):
        """The names of what differs between this machine and the one that recorded the continuation."""
        recorded = self.expected["conditions"]
        here = _conditions_here(*(name for name in ("transformers", "peft") if name in recorded))
        return [name for name in recorded if here[name] != recorded[name]]

    def assert_same_samples(self, recording):
        assert recording.samples == self.expected["samples"]

    def assert_same_to_rounding(self, recording):
        if self.program.dropout and "dropout" in self.changed_conditions():
            pytest.skip("this build of torch draws other dropout masks from the same seed")
        assert recording.metrics == [pytest.approx(step, rel=1e-4) for step in self.expected["metrics"]]
        expected = load_file(FIXTURES / self.name / "expected.safetensors")
        assert recording.tensors.keys() == expected.keys()
        for name, tensor in expected.items():
            # Adam's moments are orders of magnitude smaller than the weights, so each tensor has its own scale.
            tolerance = 1e-3 * tensor.abs().max().item()
            torch.testing.assert_close({name: recording.tensors[name]}, {name: tensor}, rtol=0, atol=tolerance)

    def assert_same_bits(self, recording):
        if self.changed_conditions():
            released = on_420819b.recordings()[self.name]
            metrics, tensors = released.metrics, released.tensors
        else:
            metrics, tensors = self.expected["metrics"], load_file(FIXTURES / self.name / "expected.safetensors")
        assert recording.metrics == metrics
        torch.testing.assert_close(recording.tensors, tensors, rtol=0, atol=0)


@functools.cache
def _conditions_here(*libraries):
    return run_ranks(1, conditions, *libraries)[0]
