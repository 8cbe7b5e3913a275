"""Several datasets as one stream."""

import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

from elastic_fsdp.errors import DataError
from elastic_fsdp.text import listing

WHOLE = 2**60  # What the shares of a stage add up to.
ALONE = ""  # The name of the one source of data that is no mixture.

Weights = Mapping[str, float]


class Mixture:
    """Draws from several datasets in fixed shares. Each has its own epochs.

    Args:
        sources: Datasets with `__len__` and `__getitem__`, by name. A resume knows each by its name.
        weights: Each source's share of the samples; they need not add up to 1. Or stages, as a list of
            `(first sample, weights)` that begins at sample 0. A source that a stage leaves out rests during it.
    """

    def __init__(self, sources: Mapping[str, Any], weights: Weights | Sequence[tuple[int, Weights]]) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(n, str) and n for n in sources):
            raise DataError(f"a Mixture's sources must be a dict from names to datasets, but are {sources!r:.80}")
        self.sources = dict(sorted(sources.items()))
        stages: Any = [(0, weights)] if isinstance(weights, Mapping) else weights
        if not isinstance(stages, Sequence) or not stages or not all(map(_is_stage, stages)):
            raise DataError(
                f"a Mixture's weights are {weights!r:.80}; give a dict from names to numbers, or stages such as "
                "[(0, {...}), (1_000_000, {...})]"
            )
        starts = [int(start) for start, _ in stages]
        if starts[0] or any(later <= earlier for earlier, later in pairwise(starts)):
            raise DataError(f"a Mixture's stages begin at the samples {starts}; they must rise, from 0")
        # Each stage's first offset, and the sources' shares in the order of their names.
        self.stages = [(start, self._shares(each)) for start, (_, each) in zip(starts, stages, strict=True)]
        if forgotten := [name for name in self.sources if all(name not in each for _, each in stages)]:
            raise DataError(f"the Mixture has no weight for {listing(map(repr, forgotten))}; give one, which may be 0")

    def __repr__(self) -> str:
        return f"Mixture({listing(self.sources)})"

    def _shares(self, weights: Weights) -> tuple[int, ...]:
        for name, weight in weights.items():
            if name not in self.sources:
                known = listing(map(repr, self.sources))
                raise DataError(f"the Mixture has a weight for {name!r}, but its sources are {known}")
            if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
                raise DataError(f"the Mixture's weight for {name!r} is {weight!r}; give a number of 0 or more")
        sums = [Fraction(0), *accumulate(Fraction(float(weights.get(name, 0))) for name in self.sources)]
        if not sums[-1]:
            raise DataError(f"the Mixture's weights {dict(weights)} are all 0; give at least one source a share")
        return tuple(stop - start for start, stop in pairwise(each * WHOLE // sums[-1] for each in sums))


def sources_of(data: Any) -> Mapping[str, Any]:
    return data.sources if isinstance(data, Mixture) else {ALONE: data}


def _is_stage(stage: Any) -> bool:
    if not isinstance(stage, Sequence) or len(stage) != 2:
        return False
    return isinstance(stage[0], numbers.Real) and float(stage[0]).is_integer() and isinstance(stage[1], Mapping)
