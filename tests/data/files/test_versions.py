import os
import pickle
import random
import shutil
from itertools import product

import fsspec.config
import pytest

from elastic_fsdp.data import JsonLinesDataset, ParquetDataset, TextDataset, terms
from elastic_fsdp.data.files import data_file
from elastic_fsdp.data.files.discover import find_files
from elastic_fsdp.errors import DataError
from elastic_fsdp.storage import Storage
from tests.support.files import column, json_lines, parquet, put

WRITERS = {
    TextDataset: lambda texts: "\n".join(texts).encode(),
    JsonLinesDataset: lambda texts: json_lines({"text": text} for text in texts).encode(),
    ParquetDataset: lambda texts: parquet({"text": texts}),
}
CONTENT = random.Random(0).randbytes(100_000)
EDITED = CONTENT[:20_000] + b"x" + CONTENT[20_001:]  # Between the samples that are hashed.


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    if request.param == "s3fs":
        monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": False})
    if request.param.startswith("s3"):
        return request.getfixturevalue("bucket") + "/data"
    return str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"


@pytest.fixture
def large(monkeypatch):
    """Makes every local file one that is too large to be hashed whole."""
    monkeypatch.setattr(data_file, "_HASHED_WHOLE", 0)


def on_a_worker(value):
    data_file._tags.clear()
    return pickle.loads(pickle.dumps(value))


def later(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # File times are as coarse as the kernel's tick.


def as_on_another_node(folder):
    shutil.copytree(folder.rename(folder.with_name("original")), folder, copy_function=shutil.copyfile)
    for path in folder.iterdir():
        later(path)


@pytest.mark.parametrize(
    ("store", "kind"),
    [*product(["local", "s3", "memory"], WRITERS), pytest.param("s3fs", ParquetDataset, marks=pytest.mark.long)],
    indirect=["store"],
)
def test_a_file_that_is_rewritten_at_its_size_or_removed_is_named(store, kind):
    write = WRITERS[kind]
    dataset = kind(put(store, {"a": write(["one"]), "b": write(["two"]), "c": write(["six"])}))
    put(store, {"a": write(["ten"])})
    Storage(store).delete(["b"])
    for reader in (dataset, on_a_worker(dataset)):
        with pytest.raises(DataError, match="/a has changed"):
            reader[0]
        with pytest.raises(DataError, match=r"/b is missing.*every node"):
            reader[1]
        assert reader[2] == {"text": "six"}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_worker_goes_on_with_the_jobs_files_and_index(location, kind, caplog, monkeypatch):
    write = WRITERS[kind]
    put(location, {"b": write(["one"]), "c": write(["two"])})
    with terms.under(job := terms.Terms()):
        first = kind(location)
        digest = first.content_digest()
    put(location, {"a": write(["new"])})
    with terms.under(on_a_worker(job)):
        with monkeypatch.context() as patch:
            patch.delattr(Storage, "read_into")
            dataset = kind(location)
            assert dataset.content_digest() == digest
        assert column(dataset) == ["one", "two"]
        assert dataset.sample_groups == first.sample_groups
        assert "added after the job began: a." in caplog.text
        put(location, {"c": write(["ten"])})
        with pytest.raises(DataError, match="/c has changed"):
            kind(location)
        Storage(location).delete(["a", "b", "c"])
        with pytest.raises(DataError, match="/b is missing"):
            kind(location)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_small_edit_of_a_large_local_file_is_named(tmp_path, large, in_place):
    (file,) = find_files(put(tmp_path, {"a": CONTENT}))
    (tmp_path / "a").write_bytes(EDITED) if in_place else put(tmp_path, {"a": EDITED})
    later(tmp_path / "a")
    for reader in (lambda: file, lambda: on_a_worker(file)):
        with pytest.raises(DataError, match="/a has changed"):
            reader().read(0, 1)


def test_a_new_mode_or_link_is_no_change(tmp_path, large):
    (file,) = find_files(put(tmp_path, {"a": CONTENT}))
    (tmp_path / "a").chmod(0o400)
    os.link(tmp_path / "a", tmp_path / "backup")
    assert file.read() == on_a_worker(file).read() == CONTENT


def test_a_small_file_is_judged_by_its_whole_content(tmp_path):
    (file,) = find_files(put(tmp_path / "data", {"a": CONTENT}))
    put(tmp_path / "data", {"a": CONTENT})
    assert file.read() == CONTENT
    put(tmp_path / "data", {"a": EDITED})
    as_on_another_node(tmp_path / "data")
    with pytest.raises(DataError, match="differs between the nodes"):
        on_a_worker(file).read(0, 1)


def test_a_nodes_own_copy_is_read_until_it_is_written(tmp_path, large):
    folder = tmp_path / "data"
    same, other = find_files(put(folder, {"a": CONTENT, "b": CONTENT}))
    put(folder, {"b": CONTENT[::-1]})
    as_on_another_node(folder)
    same, other = on_a_worker([same, other])
    assert same.read() == CONTENT
    with pytest.raises(DataError, match="/b has changed"):
        other.read(0, 1)
    (folder / "a").write_bytes(EDITED)
    with pytest.raises(DataError, match="/a has changed"):
        same.read(0, 1)


def test_any_difference_in_a_copy_of_lines_is_named(tmp_path, large):
    folder = tmp_path / "data"
    dataset = TextDataset(put(folder, {"a": "line\n" * 20_000}))
    put(folder, {"a": "line\n" * 4000 + "lime\n" + "line\n" * 15_999})
    as_on_another_node(folder)
    with pytest.raises(DataError, match="/a has changed"):
        on_a_worker(dataset)[0]


@pytest.mark.parametrize("kind", WRITERS)
def test_files_keep_their_names_when_the_data_moves_and_grows(location, kind):
    write = WRITERS[kind]
    old = {"x/part-0": write(["one", "two"]), "y/part-0": write(["six"])}
    put(f"{location}/a", old)
    put(f"{location}/b", {**old, "w/z/part-0": write(["new"])})
    before, after = kind(f"{location}/a").sample_groups.files, kind(f"{location}/b/**/part-*").sample_groups.files
    assert [part[:2] for part in before] == [part[:2] for part in after[1:]] == [("x/part-0", 2), ("y/part-0", 1)]
    (place, version), (other_place, same_version) = (part.version.split(":") for part in (before[0], after[1]))
    assert place != other_place and version == same_version
    put(f"{location}/a", {"x/part-0": write(["one", "ten"])})
    rewritten, kept = kind([f"{location}/a/x", f"{location}/a/y"]).sample_groups.files
    assert (rewritten.name, kept.name) == ("part-0", "y/part-0")
    assert rewritten.version.startswith(place) and rewritten.version != before[0].version
    assert kept.version == before[1].version


def test_the_next_job_can_tell_a_local_file_that_was_edited_between_its_samples(tmp_path, large):
    def version():
        return find_files(tmp_path)[0].version

    put(tmp_path, {"a": CONTENT})
    before = version()
    (tmp_path / "a").chmod(0o600)
    assert version() == before
    put(tmp_path, {"a": EDITED})
    later(tmp_path / "a")
    assert version() != before


def test_a_jobs_working_directory_is_the_same_when_it_is_unpacked_again(tmp_path, monkeypatch):
    versions = []
    for number, content in enumerate([CONTENT, CONTENT, EDITED]):
        monkeypatch.chdir(put(tmp_path / f"runtime_resources/working_dir_files/{number}", {"data/a": content}))
        os.utime("data/a", (number, number))
        versions += [file.version for file in find_files("data")]
    assert versions[0] == versions[1] != versions[2]


def test_a_signature_is_not_part_of_a_files_name():
    file = data_file.DataFile("https://host/data", "a.parquet?X-Amz-Signature=0123abcd", 1)
    assert data_file.file_parts([(file, 1)])[0].name == "a.parquet?X-Amz-Signature=***"
