"""How tests/fixtures/420819b was written: `python -m tests.release.write_fixtures NAME...`, with that commit's package.

A run stores its path and the host's name, so this works in /tmp/runs, and was run under `unshare --uts`.
"""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.torch import save_file

import elastic_fsdp
from elastic_fsdp import ElasticTrainer
from tests.release.internals import tool
from tests.release.recipes import PROGRAMS
from tests.release.recording import FIXTURES, conditions, digest, record, resume_on_ray, stored_tensors
from tests.support.cluster import offline_ray
from tests.support.ranks import run_ranks


def write_data(name, folder):
    draw = random.Random(name)

    def point(number):
        x = [draw.randint(-16, 16) / 16 for _ in range(4)]
        return {"id": number, "x": x, "y": x[0] * x[1] - x[2], "unread": "-" * number}

    def sentence():
        words = (("The owl", "A café", "Rain", "Zoë"), ("wakes", "waits for", "outlasts"), ("the town", "us", "夜"))
        return " and ".join(" ".join(map(draw.choice, words)) for _ in range(draw.randint(1, 3))) + "."

    for part, numbers in enumerate((range(25), range(25, 62), range(62, 83))):
        if name == "parquet":
            table = pa.Table.from_pylist([point(number) for number in numbers])
            pq.write_table(table, folder / f"{part}.parquet", row_group_size=7 + part, store_schema=False)
        elif name == "adamw":
            lines = [" ".join(map(str, [row["id"], *row["x"], row["y"]])) for row in map(point, numbers)]
            (folder / f"{part}.txt").write_text("\n\n".join(lines))
        elif name == "lora":
            rows = [{"id": number, "tokens": [draw.randrange(32) for _ in range(6)]} for number in numbers[::2]]
            (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif name == "gpt":
            rows = [{"id": number, "text": sentence()} for number in numbers[::3]]
            (folder / f"{part}.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def write(name):
    program, folder, events = PROGRAMS[name], Path("/tmp/runs", name), []
    run, data = folder / "run", folder / "data"
    data.mkdir(parents=True)
    write_data(name, data)
    recipe = program.recipe(data)
    ElasticTrainer(recipe, program.config(run, program.written_to, workers=2), on_event=events.append).fit()
    if name == "rolled-back":
        # The first checkpoint after the rollback knows which samples to leave out, and has not come to them yet.
        rollback = next(event for event in events if event.kind == "rollback")
        step = next(e.data["step"] for e in events if e.kind == "checkpoint" and e.time > rollback.time)
        assert rollback.data["step"] < step < rollback.data["bad_step"]
        assert tool("rewind", run, "--step", step) == 0
    assert tool("export", run, folder / "export") == 0
    if name == "lora":
        assert tool("export", run, folder / "adapter", "--adapter") == 0

    copy = shutil.copytree(run, folder.with_name(f"{name}-continued"))
    recording = record(recipe, program.config(copy, program.continued_to, workers=1), resume_on_ray)
    save_file(recording.tensors, folder / "expected.safetensors")
    listing = subprocess.check_output([sys.executable, "-m", "elastic_fsdp.cli", "ls", run, "--json"])
    checkpoints = json.loads(listing)["checkpoints"]
    expected = {
        "step": program.continued_to - len(recording.metrics),
        "checkpoints": checkpoints,
        "digests": [digest(stored_tensors(checkpoint["uri"])) for checkpoint in checkpoints],
        "conditions": run_ranks(1, conditions, *(("transformers", "peft") if name == "lora" else ()))[0],
        "metrics": recording.metrics,
        "samples": recording.samples,
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.copytree(folder, FIXTURES / name)


if __name__ == "__main__":
    if existing := [name for name in sys.argv[1:] if (FIXTURES / name).exists()]:
        sys.exit(f"{FIXTURES} already has {', '.join(existing)}, and a stored run is never written again")
    if subprocess.call(["git", "diff", "--quiet", "420819b", "--", "."], cwd=Path(elastic_fsdp.__file__).parent):
        sys.exit("the package differs from that of 420819b; run this in a checkout of that commit")
    with offline_ray():
        for name in sys.argv[1:]:
            write(name)
