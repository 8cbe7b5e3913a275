"""One version of a data file. Every read of it gives that version's bytes, or an error that names the file.

In a bucket, the version is the object's tag. A local path may be one shared file, or a copy on each node with other
times and another inode, so there a new tag is judged by the content.
"""

import os
import re
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import psutil
import xxhash

from elastic_fsdp.data.files.many import map_files
from elastic_fsdp.data.groups import FilePart
from elastic_fsdp.errors import DataError, ObjectMissing
from elastic_fsdp.storage import ObjectChanged, Stat, Storage, redact
from elastic_fsdp.storage.local import modified
from elastic_fsdp.storage.seekable import SeekableFile

PARQUET, JSON_LINES, TEXT = "Parquet", "JSON Lines", "text"
_FORMATS = {
    **dict.fromkeys(["parquet", "parq", "pq"], PARQUET),
    **dict.fromkeys(["jsonl", "ndjson", "json"], JSON_LINES),
    **dict.fromkeys(["txt", "text", "md", "rst"], TEXT),
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2)$")
_HASHED_WHOLE = 256 << 20  # Bytes of the smallest local files of a dataset. The others are only sampled.
_SAMPLE = 8 << 10  # Bytes at each of a file's start, middle and end.
_PIECE = 1 << 20
_NODE_LOCAL = {"apfs", "btrfs", "erofs", "ext3", "ext4", "f2fs", "overlay", "squashfs", "tmpfs", "xfs", "zfs"}

_tags: dict["DataFile", str] = {}  # The tags under which this process has found the local files.


@dataclass(frozen=True, slots=True)
class DataFile:
    folder: str  # What the user gave, without any pattern or file name.
    name: str  # Below `folder`, so it stays when the data moves or grows.
    size: int
    tag: str = ""  # The storage's, when the job listed the file. Without one, reads check nothing.
    # Of local files only:
    volume: str = ""  # The same on two nodes if they share the folder.
    sample_hash: str = ""
    whole_hash: str = ""

    def __str__(self) -> str:
        return redact(f"{self.folder.rstrip('/')}/{self.name}")

    @property
    def extension(self) -> str:
        return os.path.splitext(_COMPRESSED.sub("", self.name.lower()))[1][1:]

    @property
    def format(self) -> str | None:
        """The format that the name stands for, if any."""
        return _FORMATS.get(self.extension)

    @property
    def version(self) -> str:
        """A few characters for stored runs, which change whenever the file is written with other content."""
        if not self.volume:
            return _short_hash(f"{self.size}/{self.tag}")
        if not os.path.isabs(self.folder):  # In a job's working directory, which Ray unpacks anew for each job.
            return _short_hash(f"{self.size}/{self.whole_hash or self.sample_hash}")
        return _short_hash(f"{self.size}/{self.sample_hash}/{modified(self.tag) if self.size > 3 * _SAMPLE else ''}")

    def open(self) -> SeekableFile:
        """A file object that reads just the ranges asked for, and holds nothing open."""
        return _Reader(self)

    def read(self, start: int = 0, size: int | None = None) -> bytearray:
        """Return `size` bytes from `start` on, or fewer at the file's end."""
        left = max(0, self.size - start)
        data = bytearray(left if size is None else min(size, left))
        self.read_into(start, memoryview(data))
        return data

    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out` in one request, with the storage's retries. Several threads may call it at once."""
        storage = _storage(self.folder)
        tag = _tags.get(self, self.tag)
        try:
            try:
                storage.read_into(self.name, start, out, tag)
            except ObjectChanged:
                storage.read_into(self.name, start, out, self._accept(storage.stat(self.name)))
        except ObjectChanged:
            raise self.changed() from None
        except ObjectMissing:
            raise self.changed() if storage.exists(self.name) else self._missing() from None
        if self.volume:
            _tags.setdefault(self, tag)

    def check(self, found: "DataFile | None") -> None:
        """Raise unless what a new listing has `found` under this name is this version."""
        if found is None:
            raise self._missing()
        try:
            self._accept(Stat(found.size, found.tag))
        except (ObjectChanged, ObjectMissing):
            raise self.changed() from None

    def changed(self) -> DataError:
        return DataError(
            f"{self} has changed since the job began, or differs between the nodes; put it back as it was, or start "
            "the job again with --allow-changes data"
        )

    def _missing(self) -> DataError:
        return DataError(
            f"{self} is missing, though it was there when the job began; every node must be able to read the data, "
            "so keep it unchanged in a bucket or a shared directory"
        )

    def _accept(self, stat: Stat) -> str:
        """Return the tag of `stat`, if that is this version's or that of a faithful copy."""
        known = _tags.get(self)
        if stat.size != self.size or (self.tag and stat.tag != (known or self.tag) and not self._is_copy(stat, known)):
            raise self.changed()
        if self.volume:
            _tags[self] = stat.tag
        return stat.tag

    def _is_copy(self, stat: Stat, known: str | None) -> bool:
        found = DataFile(self.folder, self.name, *stat)
        if self.whole_hash:
            return _hash(found, whole=True) == self.whole_hash
        if not self.volume:
            return False
        if "://" in self.folder:  # A preparation's input has been uploaded since.
            return _hash(found, whole=False) == self.sample_hash
        # A sample cannot show that nothing was changed, so it counts only where no write is to be seen.
        written = modified(stat.tag) != modified(known or self.tag) and (known or _volume(self.folder) == self.volume)
        return not written and _hash(found, whole=False) == self.sample_hash


def pin(files: Sequence[DataFile], paths: int = 1) -> list[DataFile]:
    """Give local files, as they were just listed for one of so many `paths`, what tells a copy from another version."""
    volumes = {folder: _volume(folder) for folder in {file.folder for file in files} if Storage(folder).is_local}
    if not volumes:
        return list(files)
    small, left = set(), _HASHED_WHOLE // paths
    for file in sorted(files, key=lambda file: file.size):
        if (left := left - file.size) >= 0:
            small.add(file)

    def pinned(file: DataFile) -> DataFile:
        if file.folder not in volumes:
            return file
        whole = _hash(file, whole=True) if file in small else ""
        return replace(file, volume=volumes[file.folder], sample_hash=_hash(file, whole=False), whole_hash=whole)

    return map_files(pinned, files, 8)


def file_parts(files: Iterable[tuple[DataFile, int]], versions: Sequence[str] = ()) -> tuple[FilePart, ...]:
    """Describe files and their numbers of samples for `Groups`, under names that differ even across several paths.

    `versions` stand in for the files' own, where a dataset has read all their content.
    """
    parts = []
    first_folder = None
    seen: Counter[str] = Counter()
    shown = cache(redact)
    for number, (file, samples) in enumerate(files):
        first_folder = first_folder or file.folder
        folder, name = shown(file.folder).rstrip("/"), shown(file.name) if "?" in file.name else file.name
        place = _short_hash(f"{folder}/{name}")
        name = name if file.folder == first_folder else f"{os.path.basename(folder)}/{name}"
        seen[name] += 1
        name = name if seen[name] == 1 else f"{name} ({seen[name]})"
        parts.append(FilePart(name, samples, f"{place}:{versions[number] if versions else file.version}"))
    return tuple(parts)


class _Reader(SeekableFile):
    def __init__(self, file: DataFile) -> None:
        super().__init__(file.size)
        self._file = file

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        self._file.read_into(self._position, out)
        self._position += len(out)
        return len(out)


def _storage(folder: str) -> Storage:
    return _remote(folder, frozenset(os.environ.items())) if "://" in folder else Storage(folder)


@lru_cache(maxsize=64)
def _remote(folder: str, environment: frozenset[tuple[str, str]]) -> Storage:
    """One for each folder and set of credentials, since fsspec takes long to open a file system."""
    return Storage(folder)


def _short_hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))[:12]


def _hash(file: DataFile, *, whole: bool) -> str:
    digest = xxhash.xxh3_64()
    if whole or file.size <= 3 * _SAMPLE:
        starts, size = list(range(0, file.size, _PIECE)), _PIECE
    else:
        starts, size = [0, (file.size - _SAMPLE) // 2, file.size - _SAMPLE], _SAMPLE
    for start in starts:
        digest.update(file.read(start, size))
    return digest.hexdigest()


def _volume(folder: str) -> str:
    """Name a folder by its inode, and also by the host if it is on a node's own disk, where inodes often coincide."""
    path = os.path.realpath(Storage(folder).uri)
    mounts = _mounts()
    mount = max((point for point in mounts if f"{path}/".startswith(f"{point.rstrip('/')}/")), key=len, default="")
    host = socket.gethostname() if mounts.get(mount) in _NODE_LOCAL else ""
    return _short_hash(f"{host}/{os.stat(path).st_ino}")


@lru_cache(maxsize=1)
def _mounts() -> dict[str, str]:
    return {partition.mountpoint: partition.fstype for partition in psutil.disk_partitions(all=True)}
