import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic_fsdp import Config, Recipe
from elastic_fsdp.flags import parse
from tests.support.recipes import SENTENCES, train_on_ranks

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The files that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    points = [{"x": [number / 50, 1.0], "y": [number / 25]} for number in range(100)]
    Path("examples").symlink_to(ROOT / "examples")
    Path("points").mkdir()
    pq.write_table(pa.Table.from_pylist(points), "points/part-0.parquet")
    Path("corpus.txt").write_text("\n".join(SENTENCES))
    Path("reviews.jsonl").write_text('{"text": "Fine.", "stars": 4}\n')
    return tmp_path


def test_the_classifier_learns_its_shapes():
    flags = ["--recipe", f"{ROOT}/examples/classifier.py:classifier", "--run", "unused"]
    (result,) = train_on_ranks(2, parse([*flags, "--steps", "40", "--micro-batch", "16", "--lr", "1e-2"]))
    assert result["before"]["accuracy"] < 0.6
    assert result["after"]["accuracy"] > 0.8


@pytest.mark.parametrize("page", ["data.md", "recipes.md"])
def test_the_code_of_a_page_builds_recipes_that_train(project, page):
    runs = []
    for block in blocks(page, "python"):
        names = {"__name__": "page"}
        exec(block, names)
        if named := re.match(r"# (\w+\.py)", block):
            Path(named[1]).write_text(block)
        if "recipe" in names:
            runs.append((names["recipe"], Config(run="unused", steps=20, global_batch=8)))
    for block in blocks(page, "yaml"):
        Path(re.match(r"# (\S+)", block)[1]).write_text(block)
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", "").splitlines():
            if "--model" not in line and "s3://" not in line:  # those need a download or a bucket
                recipe, config = parse(shlex.split(line.removeprefix("python -m elastic_fsdp.train"), comments=True))
                if isinstance(recipe, Recipe):  # tests/training/test_functions.py trains the functions
                    runs.append((recipe, config.model_copy(update={"steps": 20, "global_batch": 8})))
    assert runs
    for result in train_on_ranks(1, *runs):
        assert sum(result["losses"][-5:]) < sum(result["losses"][:5])
