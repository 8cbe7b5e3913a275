"""The commands of docs/pretraining.md, as they stand there."""

import gzip
import json
import os
import re
import subprocess

import pytest
import torch

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.storage import Storage
from tests.support.cluster import ROOT, ray_head
from tests.support.corpus import save_tokenizer, texts

transformers = pytest.importorskip("transformers")


def json_lines(column, seed):
    return "".join(json.dumps({"id": n, column: text}) + "\n" for n, text in enumerate(texts(1500, seed))).encode()


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(1500)
def test_the_pages_commands_go_from_json_lines_in_a_bucket_to_a_resumed_run(s3_server, bucket, tmp_path):
    page = (ROOT / "docs/pretraining.md").read_text()
    exports, local, submitted, train, resume, decay, add = re.findall(r"```sh\n(.*?)```", page, re.S)
    storage = Storage(bucket)
    storage.put("data/web/0001.jsonl.gz", [gzip.compress(json_lines("text", 1))])
    storage.put("data/code/0001.jsonl", [json_lines("content", 2)])

    with ray_head(s3_server.environment) as dashboard:
        settings = {"BUCKET": bucket, "TOKENIZER": save_tokenizer(tmp_path / "tokenizer")}
        settings["RAY_API_SERVER_ADDRESS"] = dashboard
        assert re.findall(r"export (\w+)=", exports) == list(settings)

        def run(commands):
            options = {"cwd": tmp_path, "env": os.environ | settings, "capture_output": True, "text": True}
            done = subprocess.run(["bash", "-ec", commands], **options)
            print(done.stdout, done.stderr)
            assert done.returncode == 0
            return done.stdout

        assert "tokens/web holds 1,500 documents" in run(local)
        assert "tokens/code holds 1,500 documents" in run(submitted)
        first = run(train)
        second = run(resume)
        run("python -m elastic_fsdp.train --config job/pretrain.yaml --run unstopped --steps 80 --in-process")
        resumed, unstopped = (load_full(each)["model"] for each in (f"{bucket}/runs/stable", tmp_path / "unstopped"))
        torch.testing.assert_close(resumed, unstopped, rtol=0, atol=0)
        run(decay)
        before = storage.stats("tokens/web/0")
        storage.put("data/web/0000.jsonl.gz", [gzip.compress(json_lines("text", 3))])
        assert "tokens/web holds 3,000 documents" in run(add)

    assert "resumed step 40, saved by 1 worker, on 2" in second
    losses = [float(loss) for loss in re.findall(r"step \d+/\d+ \| loss ([\d.]+)", first + second)]
    assert losses[-1] < losses[0] - 1
    assert [commit.step for commit in RunLog(storage.child("runs/stable")).commits] == [20, 40, 60, 80, 100]
    assert before.items() < storage.stats("tokens/web/0").items()
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    torch.testing.assert_close(exported, load_full(f"{bucket}/runs/decay")["model"], rtol=0, atol=0)
