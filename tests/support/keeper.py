"""A slot's memory for a `Saver` in the same process."""

from elastic_fsdp.cluster.messages import SnapshotId
from elastic_fsdp.cluster.slot.snapshots import SnapshotStore


class Keeper:
    """`copies` counts those of frozen weights."""

    def __init__(self):
        self.store, self.copies = SnapshotStore("unused"), 0

    def lend(self, nbytes, frozen=False):
        return self.store.lend_here(0, nbytes, frozen)

    def keep_frozen(self, name, part):
        self.copies += 1
        self.store.keep_frozen(0, name, part)

    def keep(self, step, part, final):
        self.store.keep(0, SnapshotId(0, step), part, 1)
