"""Datasets that have a layout and no files, and jobs that only draw samples."""

from types import SimpleNamespace

from hypothesis import strategies as st

from elastic_fsdp.checkpoint.format import values
from elastic_fsdp.config import Config
from elastic_fsdp.data.fingerprint import describe, with_dropped
from elastic_fsdp.data.groups import FilePart, Groups
from elastic_fsdp.data.mixture import sources_of
from elastic_fsdp.data.order.carry_over import carry_over
from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.data.terms import Terms

group_sizes = st.lists(st.integers(0, 12), min_size=1, max_size=30).filter(sum).map(tuple)
batches = st.fixed_dictionaries({"global_batch": st.integers(1, 12), "micro_batch": st.integers(1, 5)})


def settings_of(**settings):
    return Config(run="unused", steps=1, **settings)


class Laid:
    """Samples of a byte each, in groups of `sizes`. `files` has the groups' sizes by file."""

    def __init__(self, sizes=None, *, length=None, files=None, window=None, memory=None):
        listed = tuple(size for each in files.values() for size in each) if files else sizes
        length = length or sum(listed)
        self._names = [(name, row) for name, each in (files or {}).items() for row in range(sum(each))]
        self.sample_groups = Groups(
            length=length,
            sizes=sizes or listed,
            window=window,
            nbytes=length,
            files=tuple(FilePart(name, sum(each), f"{name}:1") for name, each in (files or {}).items()),
            cache=SimpleNamespace(memory=memory or length - 1),
        )

    def __len__(self):
        return self.sample_groups.length

    def __getitem__(self, index):
        return self._names[index] if self._names else index


class Jobs:
    """One run. Each job stores its position as a checkpoint would, and the next takes it up."""

    def __init__(self, edition=2):
        self.edition = edition
        self.state = self.fingerprint = None

    def draw(self, data, count, **settings):
        """The next samples, each as its source, its epoch and itself."""
        config = settings_of(**settings)
        terms = Terms(self.edition, fingerprint=describe(data, config, self.edition))
        cursor = Cursor(data, config, self.edition)
        if self.state:
            position = Position.from_state(values.load("position", values.dump("position", self.state)))
            cursor = Cursor.from_state(data, config, carry_over(position, data, config, self.fingerprint, terms).order)
        draws = cursor.draw(range(cursor.offset, cursor.offset + count))
        self.state = Position(cursor.offset, order=cursor.to_state()).to_state()
        self.fingerprint = with_dropped(terms.fingerprint, self.fingerprint)
        return [(each.source, each.epoch, sources_of(data)[each.source][each.run().first]) for each in draws]

    def as_420819b_stored_it(self):
        self.state = {"version": 1, "offset": self.state["offset"], "skipped": []}
        self.fingerprint = {key: value for key, value in self.fingerprint.items() if key not in ("files", "edition")}
