"""Finds the data files behind a path: one file, a folder or a glob, local or on any storage."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from elastic_fsdp.errors import DataError, ObjectMissing
from elastic_fsdp.paths import anchor
from elastic_fsdp.storage import Storage, redact
from elastic_fsdp.storage.seekable import SeekableFile
from elastic_fsdp.text import listing

PARQUET, JSON_LINES, TEXT = "Parquet", "JSON Lines", "text"
_FORMATS = {
    **dict.fromkeys(["parquet", "parq", "pq"], PARQUET),
    **dict.fromkeys(["jsonl", "ndjson", "json"], JSON_LINES),
    **dict.fromkeys(["txt", "text", "md", "rst"], TEXT),
}
_UNSUPPORTED = {"csv", "tsv", "arrow", "feather", "xlsx", "zip", "tar", "tgz", "xz", "npy", "pt", "pdf"}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2)$")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|thumbs\.db|desktop\.ini", re.I)
_WILDCARD = re.compile(r"[*?[]")
_log = logging.getLogger("elastic_fsdp")


@dataclass(frozen=True)
class DataFile:
    folder: str
    name: str
    size: int

    def __str__(self) -> str:
        return redact(f"{self.folder.rstrip('/')}/{self.name}")

    @property
    def extension(self) -> str:
        return os.path.splitext(_COMPRESSED.sub("", self.name.lower()))[1][1:]

    @property
    def format(self) -> str | None:
        """The format that the name stands for, if any."""
        return _FORMATS.get(self.extension)

    def open(self) -> "_Reader":
        return _Reader(self)


Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str] | DataFile]


class _Reader(SeekableFile):
    """A file that reads just the ranges asked for, with the storage's retries, and holds nothing open."""

    def __init__(self, file: DataFile) -> None:
        super().__init__(file.size)
        self._file = file
        self._storage = Storage(file.folder)

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        try:
            self._storage.read_into(self._file.name, self._position, out)
        except ObjectMissing:
            raise DataError(
                f"{self._file} is missing or shorter than when the run started; every node must be able to "
                "read the data, so keep it unchanged in a bucket or a shared directory"
            ) from None
        self._position += len(out)
        return len(out)


def find_files(paths: Paths, wanted: str | None = None) -> list[DataFile]:
    """Return the files with data of one format, sorted by name within each path."""
    files: list[DataFile] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        files += [path] if isinstance(path, DataFile) else _find(os.fspath(path), wanted)
    if not files:
        raise DataError(f"{describe(paths)} holds no data: there are no files, or only empty ones")
    return files


def describe(paths: Paths) -> str:
    if isinstance(paths, str | os.PathLike):
        return redact(os.fspath(paths))
    return listing((redact(str(path)) for path in paths), 3) or "the list of paths"


def _find(path: str, wanted: str | None) -> list[DataFile]:
    if not path.strip():
        raise DataError("the path of the data is empty; give a file, a folder or a glob")
    place = anchor(path.removeprefix("file://"))
    found = _list_remote(place.rstrip("/")) if "://" in place else _list_local(place)
    if not found:
        raise DataError(f"no data was found at {redact(path)}; give an existing file, a folder or a glob")
    files = sorted((file for file in found if file.size), key=lambda file: f"{file.folder}/{file.name}")
    files = _select(redact(path), files, wanted)
    for file in files:
        if file.extension in _UNSUPPORTED and wanted != TEXT:
            raise DataError(
                f"{file}: .{file.extension} files cannot be read; convert the data to Parquet, JSON Lines or "
                "text, or write a recipe with a dataset of your own"
            )
    return files


def _select(path: str, files: list[DataFile], wanted: str | None) -> list[DataFile]:
    """Return those of a path's files that hold the data. A single file always does, whatever its name."""
    formats = sorted({file.format for file in files if file.format})
    if wanted is None and len(formats) > 1:
        examples = [next(f"{kind} ({file.name})" for file in files if file.format == kind) for kind in formats]
        raise DataError(f"{path} holds {' and '.join(examples)}; choose one format with a glob such as '*.jsonl'")
    chosen = [file for file in files if file.format and file.format == (wanted or formats[0])]
    if not chosen:  # such as part-00000, which only the content can tell
        return files
    others = [file.name for file in files if file.format != chosen[0].format]
    if others:
        _log.warning("%s: left out files that are not named as %s: %s", path, chosen[0].format, listing(others, 3))
    return chosen


def _is_data(name: str) -> bool:
    """False for markers and work files, such as _SUCCESS, .part-0.crc and _temporary/part-0."""
    parts = name.split("/")
    return all(part and part[0] not in "._" for part in parts) and not _ABOUT_THE_DATA.fullmatch(parts[-1])


def _list_local(path: str) -> list[DataFile]:
    def walk(top: str) -> Iterator[str]:
        if not os.path.isdir(top):
            yield top
            return
        for name in filter(_is_data, os.listdir(top)):
            yield from walk(os.path.join(top, name))

    try:
        tops = [path]
        if not (os.path.isfile(path) or os.path.isdir(path)):
            # Only what follows the folders that exist is a pattern: their names may hold brackets too.
            root = os.path.dirname(path)
            while root and not os.path.isdir(root):
                root = os.path.dirname(root)
            # Not fsspec's glob, which silently skips folders that are symbolic links.
            matches = glob.glob(path[len(root) :].lstrip("/"), root_dir=root or ".", recursive=True)
            tops = [os.path.join(root, name.rstrip("/")) for name in matches if _is_data(name.rstrip("/"))]
        names = {name for top in tops for name in walk(top)}
        return [DataFile(os.path.dirname(name) or ".", os.path.basename(name), os.path.getsize(name)) for name in names]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}") from None


def _list_remote(url: str) -> list[DataFile]:
    scheme, _, rest = url.partition("://")
    wildcard = _WILDCARD.search(rest)
    Storage(f"{scheme}://{rest.partition('/')[0]}" if wildcard else url).check()
    folder, _, name = url.rpartition("/")
    if "/" in rest and Storage(folder).exists(name):
        return [DataFile(folder, name, Storage(folder).size(name))]
    sizes = Storage(url).list()
    if sizes or not wildcard:
        return [DataFile(url, name, size) for name, size in sizes.items() if _is_data(name)]
    # A folder's name may hold brackets, so they are a pattern only if nothing is found otherwise.
    starts = {found.start() for found in (wildcard, re.search(r"[*?]", rest)) if found}
    for root in sorted({rest[:start].rpartition("/")[0] for start in starts}, reverse=True):
        if files := _match(f"{scheme}://{root}", rest[len(root) + 1 :]):
            return files
    return []


def _match(folder: str, pattern: str) -> list[DataFile]:
    """Return the files that match `pattern`, and those in the folders that do."""
    from fsspec.utils import glob_translate

    try:
        matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(pattern + '/**')}").match
    except ValueError as error:
        raise DataError(f"{redact(folder)}/{pattern}: {error}") from None
    sizes = Storage(folder).list(_WILDCARD.split(pattern)[0])
    return [DataFile(folder, name, size) for name, size in sizes.items() if _is_data(name) and matches(name)]
