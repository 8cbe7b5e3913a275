import multiprocessing
import tempfile
from pathlib import Path

import pytest

from elastic_fsdp.check.launch import write_job
from elastic_fsdp.check.procedure import run_check
from tests.support.engines import config


@pytest.fixture
def quick_check(tmp_path, monkeypatch):
    """`check`, but with every process forked from the server that `tests.support.ranks` has set up."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("forkserver")

    def check(recipe, **settings):
        directory = Path(tempfile.mkdtemp(dir=tmp_path))
        write_job(directory, recipe, config(**{"steps": 4, "device": "cpu", **settings}))
        return run_check(directory, context, context).finish()

    return check
