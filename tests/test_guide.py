import re
import subprocess
import sys

import pytest

from tests.support.cluster import ROOT, offline_ray


@pytest.mark.ray
@pytest.mark.long
def test_the_guides_program_trains_on_a_local_cluster(tmp_path):
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "guide.md").read_text(), re.DOTALL)
    (tmp_path / "first.py").write_text(program)
    with offline_ray():
        done = subprocess.run([sys.executable, "first.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    step, loss, checkpoint = done.stdout.splitlines()[-1].split()
    assert step == "100"
    assert float(loss) < 0.01
    assert checkpoint.startswith(str(tmp_path / "runs" / "first" / "checkpoints"))
    assert done.stderr == ""
