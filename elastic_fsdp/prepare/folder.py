"""The output folder: its plan of pieces, what a rerun may change, and when it counts as finished.

`_prepare/plan.json` gives each input file's version, and the pieces. The first `published` of them are listed in
`tokens.json`, and never change. Files that are added to the input become further pieces.
"""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.data.token_files.description import NAME, Description, read_description, write_description
from elastic_fsdp.data.token_files.megatron import smallest_dtype
from elastic_fsdp.errors import ConfigError, DataError
from elastic_fsdp.prepare.documents import Span
from elastic_fsdp.prepare.pieces import Piece, cut
from elastic_fsdp.prepare.receipts import STATE, Receipt, read_receipt
from elastic_fsdp.prepare.worker import Job, Task
from elastic_fsdp.storage import Storage, redact
from elastic_fsdp.text import listing

_PLAN = f"{STATE}/plan.json"
_VERSION = 1
_FILE_FIELDS = ("size", "tag", "volume", "sample_hash", "whole_hash")
_OF_A_PIECE = re.compile(rf"(\d{{6,}})-\d{{5,}}\.(?:bin|idx|mask)|{STATE}/(\d{{6,}})\.json")


@dataclass
class _Plan:
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    published: int = 0
    bad: list[str] = field(default_factory=list)  # Files that have stopped a run, and so are expected to change.


class Folder:
    """Opening one checks the job against what is stored, and plans the rest. It writes nothing until `begin`."""

    def __init__(self, job: Job, files: Sequence[DataFile]) -> None:
        self._job = job
        self._files = {file.name: file for file in files}
        self._storage = Storage(job.output)
        self._name = redact(self._storage.uri)
        self._storage.check()
        self._sizes = self._storage.list()
        self._description = read_description(self._storage)
        stored = self._read_plan()
        self.receipts = self._read_receipts(range(len(stored.pieces)))
        if stored.published or any(receipt.pairs for receipt in self.receipts.values()):
            self._check_settings()
        else:  # Nothing can be lost, as after a first try with the wrong column.
            stored, self._description = _Plan(), None
        self._changed = {name for name, version in stored.files.items() if not self._is_same(name, version)}
        self._plan = self._continued(stored)
        pairs = enumerate(zip(stored.pieces, self._plan.pieces, strict=False))
        same = {number for number, (old, new) in pairs if old == new and not self._has_changed(old)}
        self.receipts = {
            number: self.receipts[number] if number in same and self._is_whole(number) else Receipt()
            for number in range(len(self._plan.pieces))
        }

    @property
    def tasks(self) -> list[Task]:
        """One for each piece, finished or not."""
        pieces = enumerate(self._plan.pieces)
        return [Task(number, [(self._files[span.file], span) for span in piece]) for number, piece in pieces]

    def begin(self) -> None:
        if self._description is None:
            self._describe(files=None)
        # In this order, a kill at any moment leaves no receipt beside files or a plan that are not its own.
        assert self._description
        stale = [name for name in self._sizes.keys() - (self._description.files or {}) if self._is_stale(name)]
        self._storage.delete(name for name in stale if name.startswith(STATE))
        self._storage.delete(name for name in stale if not name.startswith(STATE))
        self._write_plan()

    def expect_change(self, file: str) -> None:
        self._plan.bad.append(file)
        self._write_plan()

    def finish(self) -> None:
        self.receipts |= self._read_receipts([piece for piece, old in self.receipts.items() if not old.finished])
        self._sizes = self._storage.list()
        if unfinished := [n for n, receipt in self.receipts.items() if not (receipt.finished and self._is_whole(n))]:
            raise DataError(
                f"{self._name} lacks what the workers stored for {self.tasks[unfinished[0]]}; give an --output that "
                "all nodes share, such as a bucket, and run one command on it at a time"
            )
        sizes = {name: size for piece, receipt in self.receipts.items() for name, size in receipt.sizes(piece).items()}
        if not sizes:
            raise DataError("the data holds no text: every row is empty or missing; check --column")
        if self._storage.is_local:  # Only there does a killed writer leave anything behind.
            for upload in self._storage.uploads():
                self._storage.abort(upload)
        self._plan.published, self._plan.bad = len(self._plan.pieces), []
        self._write_plan()
        self._describe(sizes)

    def _describe(self, files: dict[str, int] | None) -> None:
        identity = self._description.tokenizer if self._description else self._job.tokenizer.identity
        chat = self._job.reading.chat
        description = Description(
            tokenizer=identity,
            dtype=smallest_dtype(identity.size).name,
            finished=files is not None,
            files=files,
            settings=self._settings(),
            chat=chat is not None,
            template=chat.encoder.digest if chat and any(each.templated for each in self.receipts.values()) else None,
        )
        if description != self._description:
            write_description(self._storage, description)
            self._description = description

    def _settings(self) -> dict[str, Any]:
        reading, tokenizer = self._job.reading, self._job.tokenizer
        settings: dict[str, Any] = {
            "format": reading.format,
            "column": reading.column,
            "special_tokens": [tokenizer.before, tokenizer.after],
            "split_special_tokens": tokenizer.split_special_tokens,
        }
        if chat := reading.chat:
            settings |= {
                "column": chat.reader.column,
                "chat_template": chat.encoder.digest if chat.encoder.has_template else None,
                "date": chat.encoder.date if chat.encoder.prints_date else None,
                "named_tokens": chat.encoder.tokenizer.special_tokens_map,  # Templates print these.
            }
        return settings

    def _check_settings(self) -> None:
        assert self._description
        old, new = self._description.tokenizer, self._job.tokenizer.identity
        kinds = ["chat data" if chat else "text" for chat in (self._description.chat, self._job.reading.chat)]
        compared: list[tuple[str, bool, object, object]] = [
            ("rows read as", kinds[0] == kinds[1], kinds[0], kinds[1]),
            ("tokenizer", old.digest == new.digest, old, new),
            ("end token", old.end == new.end, old.end, new.end),
        ]
        for key, given in self._settings().items():
            stored = self._description.settings.get(key)
            compared.append((key.replace("_", " "), stored == given, repr(stored), repr(given)))
        for what, same, stored, given in compared:
            if not same:
                raise ConfigError(
                    f"{self._name} was prepared with the {what} {stored}, not {given}; give the same again, or "
                    "another --output"
                )

    def _continued(self, stored: _Plan) -> _Plan:
        """Keep the pieces before the first file that has changed, and cut all other files anew."""
        fixed = set()
        for number, piece in enumerate(stored.pieces):
            if number < stored.published or self.receipts[number].pairs:
                fixed |= {span.file for span in piece if number < stored.published or span.file not in stored.bad}
        if refused := sorted(self._changed & fixed):
            fates = (f"{name} {'has changed' if name in self._files else 'is gone'}" for name in refused)
            raise DataError(
                f"{self._name} holds the tokens of input that is no longer there: {listing(fates, 3)}. Files may "
                "only be added; put the input back as it was, or give another --output"
            )
        kept = list(takewhile(lambda piece: not self._has_changed(piece), stored.pieces))
        planned = {span.file for piece in kept for span in piece}
        others = [file for name, file in self._files.items() if name not in planned]
        versions = {name: {key: getattr(file, key) for key in _FILE_FIELDS} for name, file in self._files.items()}
        bad = [name for name in stored.bad if name not in self._changed]
        return _Plan(versions, kept + cut(others, self._job.reading), stored.published, bad)

    def _is_same(self, name: str, version: dict[str, Any]) -> bool:
        if (found := self._files.get(name)) is None:
            return False
        try:
            replace(found, **version).check(found)
        except DataError:
            return False
        return True

    def _has_changed(self, piece: Piece) -> bool:
        return any(span.file in self._changed for span in piece)

    def _is_whole(self, piece: int) -> bool:
        return self.receipts[piece].sizes(piece).items() <= self._sizes.items()

    def _is_stale(self, name: str) -> bool:
        if not (found := _OF_A_PIECE.fullmatch(name)):
            return False
        return self.receipts.get(int(found[1] or found[2]), Receipt()) == Receipt()

    def _read_receipts(self, pieces: Sequence[int]) -> dict[int, Receipt]:
        with ThreadPoolExecutor(32) as pool:
            return dict(zip(pieces, pool.map(lambda piece: read_receipt(self._storage, piece), pieces), strict=True))

    def _read_plan(self) -> _Plan:
        if self._description is None or _PLAN not in self._sizes:
            ours = {NAME} if self._description and not self._description.finished else set()
            if others := [name for name in self._sizes if name not in ours and not name.startswith(".")]:
                raise ConfigError(
                    f"--output {self._name} holds files that this command cannot go on from: {listing(others, 3)}; "
                    "give a new or an empty folder"
                )
            return _Plan()
        try:
            stored = json.loads(self._storage.get(_PLAN))
            if stored.pop("version") != _VERSION:
                raise DataError(f"{self._name} was prepared by a newer release; upgrade elastic_fsdp")
            return _Plan(**stored | {"pieces": [[Span(*span) for span in piece] for piece in stored["pieces"]]})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DataError(f"{self._name}/{_PLAN} is damaged; restore it, or give another --output") from None

    def _write_plan(self) -> None:
        self._storage.put(_PLAN, [json.dumps({"version": _VERSION, **vars(self._plan)}).encode()])
