"""The README's fine-tuning, as it stands there, on the real model."""

import os
import re
import subprocess
from contextlib import chdir

import pytest

from tests.support.cluster import ROOT, offline_ray

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("peft")

README = (ROOT / "README.md").read_text()


def block(language, word):
    [found] = [each for each in re.findall(rf"```{language}\n(.*?)```", README, re.S) if word in each]
    return found


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(1500)
def test_the_readmes_command_is_resized_and_gives_a_model_that_knows_the_answer(tmp_path, capsys):
    command, program = block("sh", "--export"), block("python", "pipeline")
    model = re.search(r"--model (\S+)", command)[1]
    if not hub.try_to_load_from_cache(model, "model.safetensors"):
        pytest.skip(f"needs `hf download {model}`")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    cache = {"HF_HUB_CACHE": hub.constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}

    with offline_ray():
        options = {"cwd": tmp_path, "env": os.environ | cache, "text": True}
        output = ""
        with subprocess.Popen(["bash", "-ec", command], stdout=subprocess.PIPE, **options) as job:
            for line in job.stdout:
                if line.startswith("step ") and "\nstep " not in output:
                    subprocess.run(re.search(r"`(elastic-fsdp scale .*?)`", README)[1].split(), check=True, **options)
                output += line
    with capsys.disabled():
        print(output)
    assert job.returncode == 0
    assert "from step 0 on 2 workers" in output and "from memory, on 1 worker" in output

    with chdir(tmp_path):
        exec(program, {})
    assert capsys.readouterr().out == program.rpartition("# ")[2]
