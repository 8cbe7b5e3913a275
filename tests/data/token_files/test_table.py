"""A sorted table is searched correctly and in few reads, however its values are spread."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsdp.data.token_files.table import SortedTable, Unsorted


def table_of(values, *, spread=3, memory=64):
    """The last of `values` is the end. Also returns the sizes of the reads, as they are made."""
    reads = []

    def read(start, stop):
        assert 0 <= start < stop < len(values)
        reads.append(stop - start)
        assert len(reads) < 10_000
        return values[start:stop]

    return SortedTable(read, len(values) - 1, int(values[-1]), spread=spread, memory=memory), reads


RUNS = st.lists(st.tuples(st.sampled_from([0, 1, 2, 9, 1000, 10**9]), st.integers(1, 300)), max_size=6)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(RUNS, RUNS, st.sampled_from([0, 3]), st.integers(1, 40), st.integers(2, 9), st.randoms(use_true_random=False))
def test_it_finds_what_a_search_in_memory_does(before, after, spread, slack, memory, random):
    steps, repeats = zip(*before, (1, 1), *after, strict=True)
    values = np.concatenate([[0], np.repeat(steps, repeats).cumsum()])
    table, _ = table_of(values, spread=spread, memory=memory)
    for _ in range(6):
        low = min(int(random.choice(values)) + random.randint(0, 1), int(values[-1]) - 1)
        high = min(low + random.choice([1, 5, 400, 10**12]), int(values[-1]))
        first, found = table.covering(low, high, slack)
        assert first == values.searchsorted(low, "right") - 1
        assert found.tolist() == values[first : values.searchsorted(high) + 1].tolist()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.integers(0, 499), st.integers(-(2**63), 2**63 - 1) | st.integers(0, 5000)), st.integers(0, 4800)
)
def test_a_damaged_table_is_refused_or_gives_rows_that_rise(damage, low):
    values = np.arange(501) * 10
    values[list(damage)] = list(damage.values())
    table, _ = table_of(values)
    for start in (low, 4800 - low, low // 2):
        try:
            first, found = table.covering(start, start + 100, 4)
        except Unsorted:
            continue
        assert found.tolist() == values[first : first + len(found)].tolist() == sorted(found)
        assert found[0] <= start < found[1]
        assert found[-2] < start + 100 <= found[-1]


@pytest.mark.parametrize(("arrange", "first_reads"), [(np.asarray, 2.5), (np.sort, 12)])
def test_few_reads_find_a_block_among_a_million_documents(arrange, first_reads):
    rng = np.random.default_rng(0)
    values = np.concatenate([[0], arrange(rng.lognormal(6, 1.3, 10**6).astype(int)).cumsum()])
    lows = rng.integers(values[-1] - 65536, size=300).tolist()
    cold = 0
    for low in lows[:50]:
        table, reads = table_of(values)
        table.covering(low, low + 65536, 1024)
        cold += len(reads)
    assert cold / 50 <= first_reads
    table, reads = table_of(values, memory=1024)
    for low in lows:
        table.covering(low, low + 65536, 1024)
    assert len(reads) / len(lows) < 1.8
