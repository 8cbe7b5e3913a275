"""What is kept of a sample to know it again."""

from collections.abc import Mapping, Sequence
from typing import Any

from elastic_fsdp.data.summaries import Summary, alike, checksums, summarize

# Checksums of the fields that no machine changes and of those that another may round, and perhaps a summary.
Mark = tuple[int, int, dict[str, Summary] | None]
Marks = dict[int, Mark]  # By the sample's number in its epoch.


def mark(sample: Any, *, with_summary: bool) -> Mark:
    return (*checksums(sample), summarize(sample) if with_summary else None)


def first_difference(before: Mapping[int, Sequence[Any]], now: Mapping[int, Sequence[Any]]) -> str | None:
    """Name the first sample that is gone, or differs by more than rounding."""
    for number, (fixed, _, summary) in before.items():
        if number not in now:
            return f"sample {number:,} is missing"
        other_fixed, _, other = now[number]
        for name in summary | other if summary is not None and other is not None else ():
            if not alike(summary.get(name), other.get(name)):
                return f"{name} differs in sample {number:,}"
        if fixed != other_fixed:
            return f"sample {number:,} differs"
    return None


def first_inexact(before: Marks, now: Marks) -> str | None:
    changed = (number for number in before if number in now and before[number][1] != now[number][1])
    return next((f"the floats of sample {number:,} differ" for number in changed), None)
