"""Gathers the token files behind paths, with their indexes and the description of their folders."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from elastic_fsdp.data.files.data_file import DataFile, pin
from elastic_fsdp.data.files.discover import describe, files_beside, list_files
from elastic_fsdp.data.files.many import map_files
from elastic_fsdp.data.token_files import mask
from elastic_fsdp.data.token_files.description import NAME, Description, read_description
from elastic_fsdp.data.token_files.documents import prepared_index
from elastic_fsdp.data.token_files.formats import TokenFile, open_alone, open_indexed
from elastic_fsdp.errors import DataError
from elastic_fsdp.storage import Storage, redact
from elastic_fsdp.text import listing

_THREADS = 64  # For requests that mostly wait.
_SMALL_INDEXES = 1 << 20
_SMALL_DATA = 32 << 20
_PARTNERS = {".bin": ".idx", ".idx": ".bin"}
_log = logging.getLogger("elastic_fsdp")


def find_token_files(
    paths: Sequence[str | DataFile], dtype: np.dtype | None
) -> tuple[list[TokenFile], Description | None]:
    """Open the files, sorted by name within each path, and return them with a description if any folder has one."""
    listed = map_files(_list, paths, _THREADS)
    described = descriptions(file for files in listed for file in files)
    description = _agreed(described)
    listed = [_without_masks(_finished(files, described), described) for files in listed]
    for path, files in zip(paths, listed, strict=True):
        if not files:
            raise DataError(
                f"{describe([path])} holds no token files (.bin or .npy); `python -m elastic_fsdp.prepare` makes "
                "them from text, JSON Lines or Parquet"
            )
    listed = list(map(_without_arrays, _with_partners(listed)))
    indexed = {_folder(file) for files in listed for file in files if _is(file, ".idx")} | described.keys()
    pairs = [pair for files in listed for pair in _pairs(files, indexed)]
    used = list({file for pair in pairs for file in pair if file})
    pinned = dict(zip(used, pin(used), strict=True))
    whole = _keeps_indexes(used)
    masks = _masks([data for data, _ in pairs], described)

    def open_file(data: DataFile, index: DataFile | None) -> TokenFile:
        if index:
            file = _open_pair(pinned[data], pinned[index], described.get(_folder(data)), whole=whole)
        else:
            file = open_alone(pinned[data], dtype)
        if dtype is not None and file.dtype.name != dtype.name:
            source = "index" if index else "header"
            raise DataError(f"{data} holds {file.dtype.name} by its {source}, not {dtype}; leave dtype out")
        return replace(file, mask=masks.get(data))

    return map_files(lambda pair: open_file(*pair), pairs, _THREADS), description


def descriptions(files: Iterable[DataFile]) -> dict[str, Description]:
    """Those of the files' folders that have one."""
    folders = list(dict.fromkeys(map(_folder, files)))
    read = map_files(lambda folder: read_description(Storage(folder)), folders, _THREADS)
    return {folder: found for folder, found in zip(folders, read, strict=True) if found}


def _keeps_indexes(files: list[DataFile]) -> bool:
    """Whether to read the indexes whole and at once. The blocks of small data are too small for look-ups to pay."""
    indexes = sum(file.size for file in files if _is(file, ".idx"))
    return indexes <= _SMALL_INDEXES or sum(file.size for file in files) <= _SMALL_DATA


def _open_pair(data: DataFile, index: DataFile, description: Description | None, *, whole: bool) -> TokenFile:
    if not description or not (sizes := description.files):
        return open_indexed(data, index, whole=whole)
    if other := next((file for file in (data, index) if file.size != sizes.get(_base(file))), None):
        open_indexed(data, index, whole=False)  # It may be able to say more.
        raise DataError(f"{other} is not the file that was prepared: {NAME} gives it another size; copy it again")
    if whole:
        return open_indexed(data, index, whole=True)
    known = prepared_index(index, data, np.dtype(description.dtype))
    return TokenFile(data, known.dtype, known.tokens, index=known)


def list_or_pair(path: str | DataFile, extensions: Sequence[str]) -> list[DataFile]:
    """Like `list_files`, but `path` may be what the two names of a pair share, as Megatron takes it."""
    try:
        found = list_files(path, extensions)
    except DataError:
        if pair := _pair_at(path):
            return pair
        raise
    # Megatron keeps its shuffles in a folder of that very name.
    return (all(file.name.startswith("cache/") for file in found) and _pair_at(path)) or found


def _pair_at(path: str | DataFile) -> list[DataFile]:
    for extension in _PARTNERS:
        with suppress(DataError):
            return list_files(f"{path}{extension}", (extension,))
    return []


def _list(path: str | DataFile) -> list[DataFile]:
    found = list_or_pair(path, (".bin", ".idx", ".npy", mask.EXTENSION, NAME))
    return [file for file in found if _base(file) == NAME or not file.name.endswith(NAME)]


def _without_arrays(files: list[DataFile]) -> list[DataFile]:
    """Trainers keep their shuffles in or below the folder of the pairs, as arrays that would pass for tokens."""
    folders = tuple({f"{_folder(file)}/" for file in files if _is(file, ".idx")})
    arrays = {file for file in files if _is(file, ".npy") and f"{_folder(file)}/".startswith(folders)}
    if arrays:
        _log.warning(
            "%s: left out arrays beside the .bin and .idx pairs: %s. If they hold tokens, give them a folder of "
            "their own",
            *(redact(files[0].folder), listing(sorted(file.name for file in arrays), 3)),
        )
    return [file for file in files if file not in arrays]


def _folder(file: DataFile) -> str:
    return f"{file.folder.rstrip('/')}/{file.name}".rpartition("/")[0] or "/"


def _base(file: DataFile) -> str:
    return file.name.rpartition("/")[2]


def _partner(name: str) -> str:
    stem, extension = os.path.splitext(name)
    other = _PARTNERS[extension.lower()]
    return stem + (other.upper() if extension.isupper() else other)


def _is(file: DataFile, extension: str) -> bool:
    return file.name.lower().endswith(extension)


def _without_masks(files: list[DataFile], described: dict[str, Description]) -> list[DataFile]:
    for file in files:
        if mask.PREPARED_NAME.fullmatch(_base(file)) and _folder(file) not in described:
            raise DataError(f"{file} is the mask of prepared chat data, but no {NAME} lies beside it; copy that too")
    return [file for file in files if not _is(file, mask.EXTENSION)]


def _masks(files: list[DataFile], described: dict[str, Description]) -> dict[DataFile, DataFile]:
    """Either all of the files have one, or none."""
    sizes = {folder: each.files or {} for folder, each in described.items() if each.chat}
    if not sizes:
        return {}
    if plain := next((file for file in files if _folder(file) not in sizes), None):
        raise DataError(
            f"{redact(next(iter(sizes)))} holds chat data, but {plain} does not; make each a source of its own, and "
            "mix those"
        )
    found = []
    for file, beside in zip(files, files_beside(files, _mask_name), strict=True):
        if beside is None:
            raise DataError(f"{file} has no {_mask_name(_base(file))} beside it, though {NAME} lists it; copy that too")
        if beside.size != (expected := sizes[_folder(file)].get(_base(beside), 0)):
            fault = "is cut short" if beside.size < expected else "is not the file that was prepared"
            raise DataError(
                f"{beside} {fault}: it has {beside.size:,} bytes, and {NAME} says {expected:,}; copy it again"
            )
        found.append(beside)
    return dict(zip(files, pin(found), strict=True))


def _mask_name(name: str) -> str:
    return os.path.splitext(name)[0] + mask.EXTENSION


def _agreed(described: dict[str, Description]) -> Description | None:
    """One that stands for all, in its tokenizer and its template."""
    first = max(described, key=lambda folder: bool(described[folder].template), default="")
    for folder, description in described.items():
        if not description.finished:
            raise DataError(
                f"the preparation of {redact(folder)} has not finished; wait for it, or if it has stopped, run the "
                "same `python -m elastic_fsdp.prepare` command again, which finishes it"
            )
        if description.tokenizer.digest != described[first].tokenizer.digest:
            raise DataError(
                f"{redact(first)} was tokenized with {described[first].tokenizer}, but {redact(folder)} with "
                f"{description.tokenizer}; prepare all of the data with one tokenizer"
            )
        if description.template not in (None, described[first].template):
            raise DataError(
                f"{redact(first)} and {redact(folder)} were prepared with different chat templates; prepare all of the "
                "data with one"
            )
    return described.get(first)


def _finished(files: list[DataFile], described: dict[str, Description]) -> list[DataFile]:
    """The token files and indexes among `files`, without those that their folder's description does not list."""
    by_folder = defaultdict(list)
    for file in files:
        by_folder[_folder(file)].append(file)
    unlisted = set()
    for folder, found in by_folder.items():
        if folder not in described or (finished := described[folder].files) is None:
            continue
        names = {_base(file) for file in found}
        if NAME in names:  # So the whole folder is meant, unless a glob has matched that name too.
            storage = Storage(folder)
            if lost := next((name for name in finished if name not in names and not storage.exists(name)), None):
                raise DataError(f"{redact(folder)}/{lost} is missing, though {NAME} lists it; copy it again")
        if others := {name for name in names if name not in finished} - {NAME}:
            _log.warning(
                "%s: left out files that its %s does not list: %s. A preparation may still be adding them; token "
                "files from elsewhere need a folder of their own",
                *(redact(folder), NAME, listing(sorted(others), 3)),
            )
            unlisted |= {file for file in found if _base(file) in others}
    return [file for file in files if _base(file) != NAME and file not in unlisted]


def _with_partners(listed: list[list[DataFile]]) -> list[list[DataFile]]:
    """Add to each path's files the other half of each pair, where there is one, and sort them."""
    singles = []
    for files in listed:
        names = {file.name for file in files}
        halves = [file for file in files if _is(file, ".bin") or _is(file, ".idx")]
        singles.append([file for file in halves if _partner(file.name) not in names])
    partners = iter(files_beside([file for files in singles for file in files], _partner))
    return [
        sorted([*files, *filter(None, islice(partners, len(single)))], key=lambda file: file.name)
        for files, single in zip(listed, singles, strict=True)
    ]


def _pairs(files: list[DataFile], indexed: set[str]) -> Iterator[tuple[DataFile, DataFile | None]]:
    """The files of one path that hold tokens, each with its index, which a `.bin` in an `indexed` folder needs."""
    by_name = {file.name: file for file in files}
    for file in files:
        if _is(file, ".idx"):
            if _partner(file.name) not in by_name:
                raise DataError(f"{file} has no {_partner(_base(file))} beside it; copy that too, or remove the index")
        elif _is(file, ".bin") and _folder(file) in indexed:
            if _partner(file.name) not in by_name:
                raise DataError(
                    f"{file} has no {_partner(_base(file))} beside it, unlike the other files of its folder; copy "
                    "that too, or if the file is bare token ids, give it a folder of its own, and its dtype"
                )
            yield file, by_name[_partner(file.name)]
        else:
            yield file, None
