import gzip
import io
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp.data import JsonLinesDataset, ParquetDataset, TextDataset
from elastic_fsdp.data.files import line_file, lines, parquet_file
from elastic_fsdp.errors import DataError
from tests.support.files import column, json_lines, parquet, put

# Reads a file without keeping it, in 1.5 GiB more than the imports take, and 30 s of CPU.
CAPPED = """
import resource, sys, psutil
from elastic_fsdp.data.files.discover import find_files
from elastic_fsdp.data.files.line_file import parse_line, read_lines
from elastic_fsdp.data.files.parquet_file import read_batches
assert "torch" not in sys.modules
limit = psutil.Process().memory_info().vms + (1536 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
(file,) = find_files(sys.argv[1])
for part in read_batches(file, 0, ["x"]) if file.extension == "parquet" else read_lines(file):
    if file.extension == "jsonl":
        parse_line(file, part)
"""


def long_line(path):
    with path.open("wb") as file:
        file.write("first\n😀".encode())
        file.truncate(1 << 40)


def packed(path):
    path.write_bytes(pa.compress(b"a\n" * (32 << 20), "zstd", asbytes=True) * 1000)


def repeated(path):
    values = pa.DictionaryArray.from_arrays(np.zeros(1_000_000, np.int32), ["a" * (1 << 20)])
    pq.write_table(pa.table({"x": values}), path, store_schema=False, write_statistics=False)


def nested(path):
    path.write_text('{"x": ' + "[" * 10_000_000)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.txt", long_line, "a.txt, line 2 is longer than the limit of 256"),
        ("a.txt.zst", packed, "a.txt.zst unpacks to more than 1"),
        ("a.jsonl", nested, "a.jsonl, line 1 is nested too deeply, past the limit of 200"),
        ("a.parquet", repeated, "a.parquet, row group 1 decodes to more than the limit of 8"),
    ],
    ids=["line", "unpacked", "nesting", "decoded"],
)
def test_a_file_far_past_a_limit_is_refused_in_little_memory_and_time(tmp_path, name, write, message):
    write(tmp_path / name)
    result = subprocess.run([sys.executable, "-c", CAPPED, tmp_path / name], capture_output=True, text=True)
    (tmp_path / name).unlink()
    assert f"DataError: {tmp_path}/{message}" in result.stderr


def test_nesting_is_allowed_up_to_the_limit(tmp_path):
    def dataset(depth):
        return JsonLinesDataset(put(tmp_path, {"a": '{"x": ' + "[" * (depth - 1) + "null" + "]" * (depth - 1) + "}"}))

    assert str(dataset(200)[0]["x"]).count("[") == 199
    with pytest.raises(DataError, match="nested too deeply"):
        dataset(201)
    assert JsonLinesDataset(put(tmp_path, {"a": json_lines([{"x": [[1]] * 500}])}))[0]["x"].shape == (500, 1)


def test_keys_without_end_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_COLUMNS", 5)
    put(tmp_path, {"a": json_lines({"text": "a", f"id {number}": 1} for number in range(9))})
    with pytest.raises(DataError, match="line 5 brings the objects' keys past the limit"):
        JsonLinesDataset(tmp_path)
    assert len(JsonLinesDataset(tmp_path, "text")) == 9


def test_a_file_must_be_past_both_the_size_and_the_ratio(tmp_path, monkeypatch):
    put(tmp_path, {"same": gzip.compress((b"a" * 999 + b"\n") * 3000)})
    put(tmp_path, {"varied": gzip.compress(b"".join(b"%099d\n" % number**5 for number in range(30_000)))})
    assert column(TextDataset(tmp_path / "same")) == ["a" * 999] * 3000
    monkeypatch.setattr(line_file, "MAX_UNPACKED", 1 << 20)
    assert len(TextDataset(tmp_path / "varied")) == 30_000
    with pytest.raises(DataError, match="unpacks to more than"):
        TextDataset(tmp_path / "same")


def test_a_row_group_is_refused_by_its_footer_or_by_what_it_grows_to(tmp_path, monkeypatch):
    texts = [f"{'a' * 5000}{number}" for number in range(1000)]
    put(tmp_path, {"delta": parquet({"x": texts}, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")})
    put(tmp_path, {"runs": parquet({"x": np.zeros(500_000), "small": pa.nulls(500_000, pa.bool_())})})
    monkeypatch.setattr(parquet_file, "MAX_EXPANDED", 1 << 20)
    with pytest.raises(DataError, match=r"delta, row group 1 decodes to more than .* 64 times its size"):
        ParquetDataset(tmp_path / "delta")
    monkeypatch.setattr(parquet_file, "MAX_GROUP", 3 << 20)
    with pytest.raises(DataError, match="runs, row group 1 is larger than the limit"):
        ParquetDataset(tmp_path / "runs")
    assert ParquetDataset(tmp_path / "runs", "small")[-1] == {"small": None}


@given(st.lists(st.text("a\r\n", min_size=1, max_size=4), max_size=8))
def test_lines_end_where_python_ends_them_however_the_bytes_arrive(pieces):
    found = [line.decode() for part in line_file._split(piece.encode() for piece in pieces) for line in part]
    assert found == list(io.StringIO("".join(pieces), newline=""))
