"""What the ranks notice about a recipe while it trains."""

from collections.abc import Callable
from typing import NamedTuple

from elastic_fsdp.distributed.collectives import all_gather_object


class _Finding(NamedTuple):
    text: str
    obstacle: bool
    digest: int | None


class Findings:
    """Collects each rank's notices, and gives each one once, on all ranks."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self.obstacles: list[str] = []  # Why the weights may depend on the number of workers. Checkpoints hold them.
        self._notify = notify
        self._pending: dict[str, _Finding] = {}
        self._settled: set[str] = set()

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    def add(self, subject: str, text: str, *, obstacle: bool = False, digest: int | None = None) -> bool:
        """Note something on this rank, or return False if `subject` is settled. A `digest` must differ by rank."""
        if subject in self._settled:
            return False
        self._pending.setdefault(subject, _Finding(text, obstacle, digest))
        return True

    def share(self) -> None:
        """Give the notices of all ranks. It is collective, so call it once any rank is known to have one pending."""
        by_subject: dict[str, list[_Finding]] = {}
        for pending in all_gather_object(self._pending):
            for subject, finding in pending.items():
                by_subject.setdefault(subject, []).append(finding)
        self._pending = {}
        self._settled.update(by_subject)
        for first, *others in by_subject.values():
            if first.digest is not None and all(other.digest == first.digest for other in others):
                continue
            if first.obstacle:
                self.add_obstacle(first.text)
            else:
                self._notify(first.text)

    def add_obstacle(self, text: str) -> None:
        """End the run's claim to be exact. All ranks call this together."""
        if text not in self.obstacles:
            self.obstacles.append(text)
            self._notify(f"exact cannot hold, and the result may depend on the number of workers: {text}")
