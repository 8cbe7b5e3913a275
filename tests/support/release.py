"""The training command of release 420819b, from this clone's history."""

import io
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.cluster import ROOT, offline_ray


def train_with_release(folder, flags, **variables):
    archive = subprocess.run(
        ["git", "archive", "--format=zip", "420819b", "elastic_fsdp"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone lacks commit 420819b")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    with offline_ray():
        command = [sys.executable, "-m", "elastic_fsdp.train", *flags, "--no-standby"]
        subprocess.run(command, cwd=folder, env=os.environ | variables | {"PYTHONPATH": str(folder)}, check=True)
