"""Settles a training function's data. The driver never runs the function, so the job's first generation does it."""

import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle
import torch.distributed as dist

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.cluster import messages
from elastic_fsdp.config import Config
from elastic_fsdp.data.changes import changes, consequences, settle
from elastic_fsdp.data.fingerprint import terms_after, with_dropped
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.distributed.collectives import raise_on_all_ranks
from elastic_fsdp.distributed.pickling import pickle_code
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.reports import Notice
from elastic_fsdp.training.restore import refuse_or_allow


class DataTerms:
    """All ranks build it, and call `settle`, together."""

    def __init__(self, join: messages.Join, start: Checkpoint | None, config: Config, control: Control) -> None:
        self._saved = start.manifest.info if start else {}
        self._rank = join.rank
        self._config = config
        self._control = control
        known = _from_rank_0(join.terms)
        self.terms: Terms = pickle.loads(known) if known else terms_after(self._saved.get("data"))

    def settle(self, data: Any, loader: Loader) -> None:
        """Make the checks that the driver makes of a recipe's data, and tell it what later generations must find."""
        terms, config, saved = self.terms, self._config, self._saved.get("data")
        if terms.fingerprint:
            return
        with raise_on_all_ranks():
            if self._rank == 0:
                described = with_dropped(settle(data, config, terms), saved)
                if saved:
                    refuse_or_allow(
                        {"data": changes(saved, described, data, config)}, config, self._saved["step"], self._notify
                    )
                    for line in consequences(saved, described, data):
                        self._notify(line)
                self._control.send(settled(terms, described))
        terms.fingerprint = _from_rank_0(terms.fingerprint)
        with raise_on_all_ranks():
            if self._rank:  # The loader has forked without a fingerprint.
                loader.verify()

    def _notify(self, text: str) -> None:
        self._control.send(Notice(text))


def settled(terms: Terms, described: Mapping[str, Any]) -> messages.Settled:
    return messages.Settled(pickle_code(terms, cloudpickle.Pickler), described)


def _from_rank_0(value: Any) -> Any:
    shared = [value]
    dist.broadcast_object_list(shared, src=0)
    return shared[0]
