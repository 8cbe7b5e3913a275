import pyarrow as pa
import pytest
import torch

from elastic_fsdp.data import JsonLinesDataset, ParquetDataset, TextDataset
from elastic_fsdp.data.files.discover import find_files
from elastic_fsdp.data.files.line_file import json_columns
from elastic_fsdp.errors import DataError
from tests.support.files import column, json_lines, parquet, put

ROWS = [
    {"text": "a", "n": 1, "ids": [1, 2], "grid": [[1.0], [2.0]], "meta": {"tags": ["x", None]}, "never": None},
    {"text": None, "n": None, "ids": [3, None], "grid": [[1.0], None], "meta": {"tags": None}, "never": None},
    {"text": "c", "n": 3, "ids": None, "grid": None, "meta": None, "never": None},
]


def write(kind, rows, **options):
    return json_lines(rows) if kind is JsonLinesDataset else parquet(pa.Table.from_pylist(rows), **options)


@pytest.mark.parametrize("kind", [JsonLinesDataset, ParquetDataset])
def test_nulls_are_none_at_any_depth(tmp_path, kind):
    first, second, third = kind(put(tmp_path, {"a": write(kind, ROWS)}))
    tensors = {"n": torch.tensor(1), "ids": torch.tensor([1, 2]), "grid": torch.tensor([[1.0], [2.0]])}
    assert repr(first) == repr(ROWS[0] | tensors)
    assert repr(second) == repr(ROWS[1] | {"grid": [torch.tensor([1.0]), None]})
    assert repr(third) == repr(ROWS[2] | {"n": torch.tensor(3)})


@pytest.mark.parametrize("kind", [JsonLinesDataset, ParquetDataset])
def test_a_column_must_be_in_some_row(tmp_path, kind):
    files = [[{"id": 0}], [{"id": 1, "text": None, "ids": []}], [{"id": 2, "text": "c", "ids": [7]}]]
    put(tmp_path, {str(number): write(kind, rows) for number, rows in enumerate(files)})
    dataset = kind(tmp_path, ["text", "ids"])
    assert column(dataset) == [None, None, "c"]
    assert dataset[0]["ids"] is None and dataset[2]["ids"].tolist() == [7]
    assert dataset.origin(1).startswith(f"{tmp_path}/1, ") and dataset.origin(1).endswith(" 1")
    with pytest.raises(DataError, match="has no column 'txet'; its columns are 'id', 'text', 'ids'"):
        kind(tmp_path, ["id", "txet"])


def test_json_rows_have_every_key(tmp_path):
    put(tmp_path, {"a": '{}\n{"b": "x"}\n{"a": "y", "b": "z"}', "b": '{"a": null}\n{"b": "x"}\n{"b": "z", "a": "y"}'})
    left_out, spelled = JsonLinesDataset(tmp_path / "a"), JsonLinesDataset(tmp_path / "b")
    assert list(left_out) == list(spelled) == [{"a": None, "b": None}, {"a": None, "b": "x"}, {"a": "y", "b": "z"}]
    assert left_out.content_digest() == spelled.content_digest()


def test_parquet_columns_that_the_first_file_lacks_are_left_out_aloud(tmp_path, caplog):
    dataset = ParquetDataset(put(tmp_path, {"a": parquet({"text": ["a"]}), "b": parquet({"url": ["u"]})}))
    assert list(dataset) == [{"text": "a"}, {"text": None}]
    assert "left out 'url'" in caplog.text


@pytest.mark.parametrize("kind", [JsonLinesDataset, ParquetDataset])
def test_the_digest_tells_where_the_nulls_are(tmp_path, kind):
    def digest(values, **options):
        return kind(put(tmp_path, {"a": write(kind, [{"x": value} for value in values], **options)})).content_digest()

    columns = [[1, None], [None, 1], [1, 0], ["", None], [None, ""], [[], None], [None, []], [[1, None]], [[None, 1]]]
    assert len(set(map(digest, columns))) == len(columns)
    assert digest([[1], [None, 2], None, [3]]) == digest([[1], [None, 2], None, [3]], row_group_size=1)


def test_the_odd_one_is_blamed(tmp_path):
    put(tmp_path, {"a.jsonl": json_lines([{"text": 7}] + [{"text": "b"}] * 5000)})
    with pytest.raises(DataError, match=r"^\S+, line 1: column 'text' holds 7, .* such as 'b' in \S+, line 2"):
        JsonLinesDataset(tmp_path / "a.jsonl")
    put(tmp_path, {"b.jsonl": json_lines([{"txet": "a"}, {"text": "b"}])})
    assert json_columns(find_files(tmp_path / "b.jsonl")) == ["txet", "text"]
    put(tmp_path, {f"{number}.parquet": parquet({"text": [value]}) for number, value in enumerate([7, "b", "c"])})
    with pytest.raises(DataError, match=r"holds integers in \S+/0.parquet, but string in \S+/1.parquet"):
        ParquetDataset(tmp_path / "*.parquet")


def test_a_value_that_python_cannot_hold_is_named_with_its_row(tmp_path):
    texts, days = pa.array([b"a", b"\xff", b"c"]).view(pa.string()), pa.array([0, 0, 10**8], pa.date32())
    dataset = ParquetDataset(put(tmp_path, {"a": parquet({"text": texts, "day": days}, row_group_size=2)}))
    assert dataset[0]["text"] == "a"
    for index in (1, 2):
        with pytest.raises(DataError, match=f"a, row {index + 1} has a value that cannot be read"):
            dataset[index]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_blank_lines_are_kept_if_asked(tmp_path, end):
    lines = ["", "one", "", " \t", "two", ""]
    put(tmp_path, {"a.txt": "\ufeff" + end.join(lines) + end + "\x1a"})
    dataset = TextDataset(tmp_path, keep_blank_lines=True, memory=2000)
    assert column(dataset) == lines
    assert dataset.origin(3).endswith("line 4")
    assert column(TextDataset(tmp_path)) == ["one", "two"]
