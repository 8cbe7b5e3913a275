"""What a piece has stored. Its receipt is written after each pair of files, so a pair without one does not count."""

import json
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from elastic_fsdp.errors import DataError, ObjectMissing
from elastic_fsdp.storage import Storage, redact

STATE = "_prepare"  # Readers of data leave out what starts with an underscore.


class Pair(NamedTuple):
    """A `.bin` and its `.idx`, and for chat data their `.mask`."""

    documents: int
    tokens: int
    bin_bytes: int
    idx_bytes: int
    mask_bytes: int | None = None
    trained: int = 0  # Of the tokens, by the mask.


@dataclass
class Receipt:
    pairs: list[Pair] = field(default_factory=list)
    rows: int = 0  # Those that were read for the pairs, with the empty and the missing ones.
    empty: int = 0
    missing: int = 0
    finished: bool = False
    templated: bool = False  # Whether a row has gone through the chat template.

    def sizes(self, piece: int) -> dict[str, int]:
        """The files that this vouches for."""
        return {
            f"{pair_name(piece, number)}.{extension}": size
            for number, pair in enumerate(self.pairs)
            for extension, size in (("bin", pair.bin_bytes), ("idx", pair.idx_bytes), ("mask", pair.mask_bytes))
            if size is not None
        }


def pair_name(piece: int, pair: int) -> str:
    return f"{piece:06d}-{pair:05d}"


def receipt_name(piece: int) -> str:
    return f"{STATE}/{piece:06d}.json"


def read_receipt(folder: Storage, piece: int) -> Receipt:
    try:
        stored = json.loads(folder.get(receipt_name(piece)))
        return Receipt(**stored | {"pairs": [Pair(*pair) for pair in stored["pairs"]]})
    except ObjectMissing:
        return Receipt()
    except (ValueError, KeyError, TypeError):
        place = redact(f"{folder.uri}/{receipt_name(piece)}")
        raise DataError(f"{place} is damaged; delete it, and its piece is tokenized again") from None


def write_receipt(folder: Storage, piece: int, receipt: Receipt) -> None:
    folder.put(receipt_name(piece), [json.dumps(asdict(receipt)).encode()])
