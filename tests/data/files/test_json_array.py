"""A .json file that holds one array gives the rows of the same objects as JSON Lines."""

import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsdp.data import JsonLinesDataset
from elastic_fsdp.data.files.json_array import split_array
from elastic_fsdp.errors import DataError
from tests.support.files import put

ROWS = [{"text": f'é "{n}" ]}},\n😀', "more": {"a": [True, None, "\\"]}} for n in range(60)]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def split(content, piece, limit=1000):
    pieces = (content[start : start + piece] for start in range(0, len(content), piece))
    return split_array("a.json", pieces, 0, 1, to_end=True, limit=limit)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 1]), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_it_does_not_matter_where_the_pieces_end(values, indent, line_end, escaped):
    rows = [{"x": value} for value in values]
    content = json.dumps(rows, indent=indent, ensure_ascii=escaped).replace("\n", line_end).encode()
    for piece in (1, 7, 10_000):
        found = list(split(content, piece, limit=10_000))
        assert [json.loads(raw) for _, _, raw in found] == rows
        for number, offset, raw in found:
            assert content[offset:].startswith(raw)
            assert number == 1 + content[:offset].count(line_end.encode())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.json", "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\n\x1a"),
        ("a.json", json.dumps(ROWS, ensure_ascii=False).encode("utf-16")),
        ("a.JSON.gz", gzip.compress(json.dumps(ROWS, indent=1).encode())),
    ],
    ids=["one line", "Windows", "UTF-16", "gzip"],
)
def test_an_array_has_the_rows_and_the_digest_of_its_lines(tmp_path, name, content):
    put(tmp_path, {name: content, "b.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS)})
    dataset = JsonLinesDataset(tmp_path / name, memory=10_000)
    assert len(dataset.sample_groups.sizes) > 5
    assert [dataset[index] for index in reversed(range(len(dataset)))] == ROWS[::-1]
    assert dataset.content_digest() == JsonLinesDataset(tmp_path / "b.jsonl").content_digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1},\n{"a":\n oops}\n]', r"line 4 \(byte 19\) is not a valid JSON array of objects"),
        ('[{"a": 1}\n{"a": 2}]', "line 2 .* a comma or the array's end"),
        ('[{"a": 1},\n]', "line 2 .*Expecting an object"),
        ('[\n\n"a"]', "line 3 .*Expecting an object"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2 .* nothing more after"),
        ('[{"a": 1},\n{"a": 2}', "line 2 .* cut short"),
        ('[{"a": 1},\n{"a": "b', "line 2 .*Unterminated string"),
        ('[{"a": 1},', "line 1 .* cut short"),
        ('[{"a": 1}, {"a": "b"}, {"a": 2}]', r"line 1 \(byte 11\): column 'a' holds 'b'"),
        ('[\n{\n"a": "é"}]'.encode("cp1252"), "line 3 is not UTF-8"),
        ('[{"a":' + "[" * 100_000, "line 1 .* nested too deeply"),
        ("[ ]", "holds no rows"),
    ],
    ids=range(12),
)
def test_a_fault_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        JsonLinesDataset(put(tmp_path, {"a.json": content}))


def test_memory_is_bounded_by_an_object_and_an_object_by_the_limit():
    content = json.dumps([{"text": "a" * 1000}] * 2000).encode()
    tracemalloc.start()
    try:
        assert sum(1 for _ in split(content, 4096, limit=2000)) == 2000
        assert tracemalloc.get_traced_memory()[1] < len(content) / 10
    finally:
        tracemalloc.stop()
    with pytest.raises(DataError, match=r"line 1 .* longer than the limit of 500 B"):
        list(split(content, 100, limit=500))
