"""Gathers the token files behind paths, with their indexes and the description of their folders."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.data.files.discover import describe, files_beside, list_files
from elastic_fsdp.data.token_files.description import NAME, Description, TokenizerIdentity, read_description
from elastic_fsdp.data.token_files.formats import TokenFile, open_alone, open_indexed
from elastic_fsdp.errors import DataError
from elastic_fsdp.storage import Storage, redact
from elastic_fsdp.text import listing

THREADS = 64  # For requests that mostly wait.
_WHOLE_INDEXES = 4 << 20  # Bytes of all indexes, up to which they are read at once and kept: 200,000 documents.
_PARTNERS = {".bin": ".idx", ".idx": ".bin"}
_log = logging.getLogger("elastic_fsdp")


@dataclass(frozen=True)
class _Pair:
    data: DataFile
    index: DataFile | None


def find_token_files(
    paths: Sequence[str | DataFile], dtype: np.dtype | None
) -> tuple[list[TokenFile], TokenizerIdentity | None]:
    """Open the files, sorted by name within each path, and return them with their tokenizer if that is known."""
    with ThreadPoolExecutor(THREADS) as pool:
        listed = [_list(path) for path in paths]
        folders = list(dict.fromkeys(_folder(file) for files in listed for file in files))
        read = pool.map(lambda folder: read_description(Storage(folder)), folders)
        described = {folder: found for folder, found in zip(folders, read, strict=True) if found}
        tokenizer = _one_tokenizer(described)
        pairs = []
        for path, files in zip(paths, listed, strict=True):
            if not (finished := _finished(files, described)):
                raise DataError(
                    f"{describe([path])} holds no token files (.bin or .npy); `python -m elastic_fsdp.prepare` makes "
                    "them from text, JSON Lines or Parquet"
                )
            pairs += _pair(finished, described)
        whole = sum(pair.index.size for pair in pairs if pair.index) <= _WHOLE_INDEXES

        def open_file(pair: _Pair) -> TokenFile:
            file = open_indexed(pair.data, pair.index, whole=whole) if pair.index else open_alone(pair.data, dtype)
            if dtype is not None and file.dtype.name != dtype.name:
                source = "index" if file.index else "header"
                raise DataError(f"{file.data} holds {file.dtype.name} by its {source}, not {dtype}; leave dtype out")
            return file

        return list(pool.map(open_file, pairs)), tokenizer


def _list(path: str | DataFile) -> list[DataFile]:
    try:
        found = list_files([path], (".bin", ".idx", ".npy", NAME))
    except DataError:
        for extension in _PARTNERS:  # Megatron names a pair by what its two names share.
            with suppress(DataError):
                return list_files(f"{path}{extension}", (extension,))
        raise
    return [file for file in found if _base(file) == NAME or not file.name.endswith(NAME)]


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


def _one_tokenizer(described: dict[str, Description]) -> TokenizerIdentity | None:
    first = next(iter(described), "")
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
    return described[first].tokenizer if described else None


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
        if others := names - {NAME, *finished, *map(_partner, finished)}:
            _log.warning(
                "%s: left out files that its %s does not list: %s. A preparation may still be adding them; token "
                "files from elsewhere need a folder of their own",
                *(redact(folder), NAME, listing(sorted(others), 3)),
            )
            unlisted |= {file for file in found if _base(file) in others}
    return [file for file in files if _base(file) != NAME and file not in unlisted]


def _pair(files: list[DataFile], described: dict[str, Description]) -> list[_Pair]:
    """Give each `.bin` its index, also where the path has named only one of the two."""
    by_name = {file.name: file for file in files}
    single = [file for file in files if (_is(file, ".bin") or _is(file, ".idx")) and _partner(file.name) not in by_name]
    for file, partner in zip(single, files_beside(single, _partner), strict=True):
        if partner:
            by_name[partner.name] = partner
        elif _is(file, ".idx"):
            raise DataError(f"{file} has no {_partner(_base(file))} beside it; copy that too, or remove the index")
    indexed = {_folder(file) for file in by_name.values() if _is(file, ".idx")} | described.keys()
    pairs = []
    for name, file in sorted(by_name.items()):
        index = by_name.get(_partner(name)) if _is(file, ".bin") else None
        if _is(file, ".bin") and not index and _folder(file) in indexed:
            raise DataError(
                f"{file} has no {_partner(_base(file))} beside it, unlike the other files of its folder; copy that "
                "too, or if the file is bare token ids, give it as a path of its own, with its dtype"
            )
        if not _is(file, ".idx"):
            pairs.append(_Pair(file, index))
    return pairs
