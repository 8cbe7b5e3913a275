import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp.checkpoint.run import records
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.storage import Storage

DIRECTORY = "checkpoints/step-00000010-20260101T000000_0123abcd"
COMMIT = {
    "step": 10,
    "directory": DIRECTORY,
    "checksum": "c",
    "world_size": 2,
    "nbytes": 5,
    "metrics": {"loss": 1.5},
    "time": 1.0,
}
FIELDS = {
    "version": 1,
    "number": 0,
    "previous": "",
    "nonce": "n",
    "time": 1.0,
    "driver": "d",
    "event": {"kind": "commit", "commit": COMMIT},
}

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


def sealed(**changes):
    return records.seal(json.dumps(FIELDS | changes, separators=(",", ":")).encode())[0]


def test_a_record_of_format_1_reads_as_it_always_has():
    stored = sealed()[:-35] + b'8539abda8804d414b821599c96074f53"}\n'
    record, _ = records.decode(records.Record, stored, "here")
    assert record.event.commit == records.Commit(**COMMIT)


def test_unknown_fields_and_a_changed_line_ending_are_tolerated():
    record, _ = records.decode(records.Record, sealed(later="field").replace(b"\n", b"\r\n"), "here")
    assert record.event.commit.step == 10


def test_every_flipped_bit_and_every_cut_is_noticed():
    data = sealed().rstrip()
    flipped = [data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for at in range(len(data)) for bit in range(8)]
    for damaged in flipped + [data[:length] for length in range(len(data))]:
        with pytest.raises(records.Unreadable):
            records.decode(records.Record, damaged, "here")


@pytest.mark.parametrize(
    ("changes", "finding"),
    [({"version": 3}, "format version 3"), ({"event": {"kind": "fork"}}, 'kind "fork"')],
)
def test_a_record_from_a_later_release_is_refused_and_not_taken_for_damage(tmp_path, changes, finding):
    Storage(tmp_path).put("log/00000000.json", [sealed(**changes)])
    with pytest.raises(CheckpointError, match=f"00000000.json .*{finding}.*upgrade") as caught:
        RunLog(Storage(tmp_path)).claim()
    assert "repair" not in str(caught.value).replace(str(tmp_path), "")


def test_an_oversized_record_is_refused(tmp_path):
    (tmp_path / "log").mkdir()
    with open(tmp_path / "log/00000000.json", "wb") as file:
        file.truncate(2**40)
    with pytest.raises(CheckpointError, match=r"00000000.json is larger than the limit of 32 MiB"):
        RunLog(Storage(tmp_path)).refresh()


def test_deep_nesting_is_refused():
    data, _ = records.seal(b'{"version":1,"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}")
    with pytest.raises(records.Unreadable, match="malformed"):
        records.decode(records.Record, data, "here")


@pytest.mark.parametrize("directory", ["../x", f"{DIRECTORY}/../..", f"/{DIRECTORY}", f"{DIRECTORY}\n", "log"])
def test_a_record_cannot_point_outside_the_checkpoints(directory):
    with pytest.raises(records.Unreadable, match="malformed"):
        records.decode(records.Record, sealed(event={"kind": "retire", "directories": [directory]}), "here")


@given(st.sampled_from([*FIELDS, *COMMIT]), json_values, st.binary(max_size=40), st.integers(0, 400))
def test_a_forged_record_is_parsed_or_refused_and_nothing_else(field, value, noise, at):
    changed = {field: value} if field in FIELDS else {"event": {"kind": "commit", "commit": COMMIT | {field: value}}}
    spliced = sealed()[:-48][:at] + noise + sealed()[:-48][at:]
    for data in (noise, sealed(**changed), records.seal(spliced)[0]):
        try:
            record, _ = records.decode(records.Record, data, "here")
        except CheckpointError:
            continue
        assert records.decode(records.Record, records.encode(record)[0], "here")[0].number == record.number
