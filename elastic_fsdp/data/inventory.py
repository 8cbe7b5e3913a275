"""A fingerprint's record of the files that the samples came from, by which a resume knows those that were added."""

import base64
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import xxhash

from elastic_fsdp.data.groups import FilePart

MAX_FILES = 500_000  # Each takes 43 bytes of every manifest. Beyond this, added files are taken to come last.
_ENTRY = np.dtype([("name", "<u8"), ("place", "<u8"), ("version", "<u8"), ("samples", "<i8")])


def pack(files: Sequence[FilePart]) -> str | None:
    return base64.b64encode(_entries(files).tobytes()).decode() if 0 < len(files) <= MAX_FILES else None


class Comparison:
    """The files of now against those that `pack` recorded."""

    def __init__(self, packed: str, files: Sequence[FilePart]) -> None:
        old, new = np.frombuffer(base64.b64decode(packed), _ENTRY), _entries(files)
        # Names alone are needed only once the data has moved. In a list of folders, they may come several times.
        by = "place" if np.isin(old["place"], new["place"]).all() else "name"
        present = set(new[by].tolist())
        remaining = enumerate(new[by].tolist())
        matches = [
            next((number for number, key in remaining if key == wanted), None) if wanted in present else None
            for wanted in old[by].tolist()
        ]
        pairs = [(entry, number) for entry, number in zip(old, matches, strict=True) if number is not None]
        known = set(matches)
        self.added = [file.name for number, file in enumerate(files) if number not in known]
        self.lost = len(old) - len(pairs)
        self.shorter = [files[n].name for entry, n in pairs if files[n].samples < entry["samples"]]
        self.rewritten = [
            files[n].name for entry, n in pairs if by == "place" and new[n]["version"] != entry["version"]
        ]
        starts = [0, *accumulate(file.samples for file in files)]
        self._kept = [(starts[number], starts[number] + int(entry["samples"])) for entry, number in pairs]

    def old_samples(self) -> tuple[tuple[int, int], ...] | None:
        """The ranges of indices that the old samples have now, or None if some are gone."""
        if self.lost or self.shorter:
            return None
        ranges: list[tuple[int, int]] = []
        for start, stop in self._kept:
            if ranges and ranges[-1][1] == start:
                ranges[-1] = (ranges[-1][0], stop)
            elif start < stop:
                ranges.append((start, stop))
        return tuple(ranges)


def _entries(files: Sequence[FilePart]) -> np.ndarray:
    def number(text: str) -> int:
        return xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape"))

    rows = [(number(name), number(version.partition(":")[0]), number(version), count) for name, count, version in files]
    return np.array(rows, _ENTRY)
