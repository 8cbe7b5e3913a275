"""Resumes the stored runs with the package of 420819b, for a machine whose arithmetic is not that of the fixtures."""

import functools
import io
import os
import pickle
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.release.recipes import PROGRAMS
from tests.release.recording import FIXTURES, record, tensors_of
from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[2]


@functools.cache
def recordings():
    """By name, what 420819b makes of each stored run on this machine."""
    command = ["git", "archive", "--format=zip", "420819b", "elastic_fsdp"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the fixtures were recorded with other arithmetic, and this clone lacks commit 420819b")
    with TemporaryDirectory() as release:
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(release)
        environment = os.environ | {"PYTHONPATH": f"{release}{os.pathsep}{ROOT}"}
        subprocess.run([sys.executable, "-m", __name__], cwd=release, env=environment, check=True)
        return pickle.loads(Path(release, "recordings.pickle").read_bytes())


def resume(recipe, config):
    """`internals.resume_without_ray`, in the names of 420819b."""
    from elastic_fsdp.checkpoint.reader import Checkpoint
    from elastic_fsdp.cluster.preflight import preflight

    from elastic_fsdp.storage import Storage
    from elastic_fsdp.training.engine import Engine

    start = preflight(recipe, config, print).start

    def train():
        engine = Engine(recipe, config, "cpu", notify=print)
        try:
            engine.restore(Checkpoint.open(Storage(config.run).child(start.directory), start.checksum))
            metrics = [engine.train_step(tuple, lambda: None).metrics for _ in range(engine.step, config.steps)]
            state = {".".join(map(str, key)): value for key, value in engine.state().items()}
            return metrics, tensors_of({k: v for k, v in state.items() if k.startswith(("model.", "optimizer."))})
        finally:
            engine.close()

    return run_ranks(1, train)[0]


if __name__ == "__main__":
    found = {}
    for name, program in PROGRAMS.items():
        if name != "lora" or find_spec("peft"):
            config = program.config(FIXTURES / name / "run", program.continued_to, workers=1)
            found[name] = record(program.recipe(FIXTURES / name / "data"), config, resume)
    Path("recordings.pickle").write_bytes(pickle.dumps(found))
