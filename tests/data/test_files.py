import bz2
import gzip
import pickle
import random
import shutil

import pyarrow as pa
import pytest
import torch

from elastic_fsdp import ParquetDataset
from elastic_fsdp.config import Config
from elastic_fsdp.data import JsonLinesDataset, TextDataset
from elastic_fsdp.data.files import line_file
from elastic_fsdp.data.fingerprint import differences, fingerprint
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.errors import DataError, StorageError
from elastic_fsdp.storage import Storage
from tests.support.files import column, json_lines, parquet, put

TEXTS = [f"  zeile {number} é\u2028😀" for number in range(40)]
SPELLINGS = {
    "plain": str.encode,
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "joined with marks": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-32 in gzip": lambda text: gzip.compress(("\ufeff" + text).encode("utf-32-be")),
    "gzip": lambda text: gzip.compress(text.encode()[:99]) + gzip.compress(text.encode()[99:]),
    "bz2": lambda text: bz2.compress(text.encode("utf-8-sig")),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


def epoch(dataset, *, rank=0, world=1, processes=0):
    config = Config(run="unused", steps=len(dataset) // 20, seed=1, global_batch=20, micro_batch=5, loaders=processes)
    loader = Loader(dataset, list, config, rank=rank, world=world)
    try:
        steps = [list(loader.next_step()) for _ in range(config.steps)]
    finally:
        loader.close()
    return [int(row["id"]) for step in steps for part in step if part.index is not None for row in part.batch]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("kind", [TextDataset, JsonLinesDataset])
def test_the_spelling_of_a_file_changes_nothing(tmp_path, monkeypatch, kind, spelling):
    monkeypatch.setattr(line_file, "_REQUEST", 37)
    monkeypatch.setattr(line_file, "_PIECE", 11)
    text = "\n".join(TEXTS) + "\n" if kind is TextDataset else json_lines({"text": text} for text in TEXTS)
    put(tmp_path, {"plain": text, "other": SPELLINGS[spelling](text)})
    plain, other = (kind(tmp_path / name, memory=3000) for name in ("plain", "other"))
    assert len(other.sample_groups.sizes) > other.sample_groups.window
    assert column(other) == TEXTS
    assert fingerprint(other) == fingerprint(plain)


def test_a_file_a_folder_and_a_glob_give_the_same_rows(location, caplog):
    folder = f"{location}/my [données]"
    parts = {"a/part-0.parquet": ["a", "b"], "b/part-1.parquet": ["c"], "b/part-2.parquet": []}
    put(folder, {name: parquet({"text": rows}) for name, rows in parts.items()})
    clutter = ["_SUCCESS", "a/.part-0.parquet.crc", "_temporary/x.parquet", "README.md", "dataset_info.json"]
    put(folder, {"empty.parquet": b"", **dict.fromkeys(clutter, "not data")})
    paths = [folder, folder + "/", f"{location}/**/*.parquet", f"{location}/my*", f"{folder}/*/part-[01].*"]
    for path in [*paths, [f"{folder}/a", f"{folder}/b"]]:
        assert column(ParquetDataset(path)) == ["a", "b", "c"], path
    assert column(ParquetDataset(f"{folder}/b/part-1.parquet")) == ["c"]
    assert not caplog.messages
    for path in ("nothing", "*.jsonl", "my"):
        with pytest.raises(DataError, match="no data was found at"):
            ParquetDataset(f"{location}/{path}")
    with pytest.raises(DataError, match="only empty ones"):
        ParquetDataset(f"{folder}/empty.parquet")


def test_files_of_another_kind_are_left_out_aloud(tmp_path, caplog):
    put(tmp_path, {"a.jsonl": '{"text": "a"}', "b.csv": "text\nb"})
    assert column(JsonLinesDataset(tmp_path)) == ["a"]
    assert "left out" in caplog.text
    assert "b.csv" in caplog.text


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(StorageError, match="bucket does not exist"):
        ParquetDataset(f"{bucket}-typo/train/*.parquet")


def test_values_come_as_models_take_them(tmp_path):
    rows = [
        {"x": [1, 2], "y": 1, "ids": [[1, 2], [3, 4]], "flag": True, "name": "a", "meta": {"k": None}},
        {"x": [0.5, 1], "y": 2.5, "ids": [[5], [6, 7]], "flag": False, "name": "b", "meta": {"k": "v"}},
    ]
    put(tmp_path, {"a.jsonl": json_lines(rows), "a.parquet": parquet(pa.Table.from_pylist(rows))})
    for dataset in (JsonLinesDataset(tmp_path / "a.jsonl"), ParquetDataset(tmp_path / "a.parquet")):
        dataset[0]["x"].zero_()
        first = dataset[0]
        assert (first.pop("name"), first.pop("meta")) == ("a", {"k": None})
        expected = {"x": [1.0, 2.0], "y": 1.0, "ids": [[1, 2], [3, 4]], "flag": True}
        torch.testing.assert_close(first, {name: torch.tensor(value) for name, value in expected.items()})
        assert [part.tolist() for part in dataset[-1]["ids"]] == [[5], [6, 7]]
        assert len(list(dataset)) == 2
        assert fingerprint(dataset)["content"]


def test_columns_are_chosen_and_rows_transformed(tmp_path):
    names = pa.array(["a", "b"]).dictionary_encode()
    put(
        tmp_path,
        {"a.parquet": parquet({"name": names, "n": pa.array([1, 2], pa.uint16()), "bad": [None, 1]})},
    )
    dataset = ParquetDataset(tmp_path, ["n", "name"], transform=lambda row: row["name"] * row["n"].item())
    assert list(dataset) == ["a", "bb"]


GOOD = '{"text": "a", "ids": [1]}\n\n'
GOOD_PARQUET = parquet({"text": ["a"], "ids": [[1]]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + '{"text": "b", "ids": [1', "b.jsonl, line 3 is not valid JSON"),
        (GOOD + '["b"]', "b.jsonl, line 3 holds .* not an object"),
        ('[\n{"text": "b"}\n]', "b.jsonl, line 1 .* one JSON array must be named .json"),
        (GOOD + "[" * 100_000, "b.jsonl, line 3 is nested too deeply"),
        (GOOD + '{"text": "b", "ids": [1, "n/a"]}', "b.jsonl, line 3: column 'ids' .* both text and numbers"),
        (GOOD.encode("utf-16")[:-1], "b.jsonl is damaged or cut short"),
        (GOOD.encode("utf-16-le"), "b.jsonl, line 1 is not UTF-8"),
        (GOOD + '{"text": 7, "ids": [1]}', "b.jsonl, line 3: column 'text' holds 7"),
        (GOOD.encode() + '{"text": "é"}'.encode("cp1252"), "b.jsonl, line 3 is not UTF-8"),
        (gzip.compress(GOOD.encode() * 99, mtime=0)[:-20], "b.jsonl is damaged or cut short"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named_before_training(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        JsonLinesDataset(put(tmp_path, {"a.jsonl": GOOD, "b.jsonl": content}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (parquet({"text": [1.5], "ids": [[1]]}), "write all files with one schema"),
        (GOOD_PARQUET[:-9], "cannot be read as Parquet"),
    ],
    ids=range(2),
)
def test_a_bad_parquet_file_is_named_before_training(tmp_path, content, message):
    with pytest.raises(DataError, match=f"b.parquet.* {message}"):
        ParquetDataset(put(tmp_path, {"a.parquet": GOOD_PARQUET, "b.parquet": content}))


def large(location, **options):
    """400 rows in 20 row groups, of which 4 fit in memory."""
    rng = random.Random(0)
    for part in range(2):
        columns = {
            "id": range(200 * part, 200 * part + 200),
            "bytes": [rng.randbytes(2000) for _ in range(200)],
        }
        put(location, {f"{part}.parquet": parquet(columns, **{"row_group_size": 20, **options})})
    return ParquetDataset(location, memory=200_000)


@pytest.mark.parametrize(("rank", "world"), [(0, 1), (2, 3)])
def test_parquet_larger_than_memory_is_read_once_an_epoch(tmp_path, monkeypatch, rank, world):
    dataset, fetched, read_into = large(str(tmp_path)), [], Storage.read_into
    assert dataset.sample_groups.window == 4
    monkeypatch.setattr(Storage, "read_into", lambda *call: fetched.append(len(call[3])) or read_into(*call))
    held = pa.total_allocated_bytes()
    ids = epoch(dataset, rank=rank, world=world)
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    footers = 2 * 65536
    assert sum(fetched) <= size + footers
    assert pa.total_allocated_bytes() - held < size / 2
    assert len(set(ids)) == len(ids) == (400 if world == 1 else 100)
    assert len({number // 20 for number in ids[:20]}) == (4 if world == 1 else 1)


def test_the_order_is_the_same_from_s3_in_prefetch_processes(tmp_path, bucket):
    local, remote = large(str(tmp_path)), large(bucket + "/data")
    assert differences(fingerprint(local), fingerprint(remote)) == []
    shipped = pickle.dumps(remote)
    assert len(shipped) < 5000
    assert epoch(remote, processes=2) == epoch(pickle.loads(shipped)) == epoch(local)


def test_random_access_to_large_data_is_warned_of(tmp_path, caplog):
    epoch(torch.utils.data.Subset(large(str(tmp_path)), range(400)))
    assert len(caplog.messages) == 1
    assert "transform=" in caplog.text


def test_other_row_groups_matter_only_where_they_shape_the_shuffle(tmp_path):
    first = large(str(tmp_path / "a"))
    packed = large(str(tmp_path / "b"), compression="zstd")
    recut = large(str(tmp_path / "c"), row_group_size=25)
    assert differences(fingerprint(first), fingerprint(packed)) == []
    assert "other row groups" in " ".join(differences(fingerprint(first), fingerprint(recut)))
    small, small_recut = ParquetDataset(tmp_path / "a"), ParquetDataset(tmp_path / "c")
    assert differences(fingerprint(small), fingerprint(small_recut)) == []
    assert epoch(small) == epoch(small_recut)


@pytest.mark.parametrize("kind", [ParquetDataset, JsonLinesDataset])
@pytest.mark.parametrize("change", [{"text": "other"}, {"ids": [1, 3]}])
def test_one_changed_row_is_noticed(tmp_path, kind, change):
    def of(rows):
        content = parquet(pa.Table.from_pylist(rows)) if kind is ParquetDataset else json_lines(rows)
        return fingerprint(kind(put(tmp_path, {"part-0": content})))

    rows = [{"text": "same", "ids": [1, 2]}] * 500
    assert "other content" in differences(of(rows), of([*rows[:7], rows[7] | change, *rows[8:]]))[0]


def test_each_node_reads_its_own_copy_of_a_jobs_directory(tmp_path, monkeypatch):
    head, node = (tmp_path / name / "runtime_resources/working_dir_files/_ray_pkg_1" for name in ("head", "node"))
    put(head, {"data/a.txt": "shipped"})
    monkeypatch.chdir(head)
    shipped = pickle.dumps(TextDataset("data"))
    shutil.move(tmp_path / "head", tmp_path / "node")
    monkeypatch.chdir(node)
    assert column(pickle.loads(shipped)) == ["shipped"]


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path, {"a.txt": "here"}))
    dataset = TextDataset("*.txt")
    monkeypatch.chdir("/")
    assert column(dataset) == ["here"]


def test_a_hugging_face_dataset_is_read_as_it_is():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"id": range(40)})
    assert epoch(dataset, processes=1) == epoch([{"id": number} for number in range(40)])
    assert differences(fingerprint(dataset), fingerprint(dataset.with_format("torch"))) == []
    assert differences(fingerprint(dataset), fingerprint(dataset.shuffle(seed=0)))
