import itertools
import math
import random

import pytest

from elastic_fsdp.cluster.policy.stragglers import Slowness, Stragglers, worth_leaving


def watch(seconds, work, step_seconds=2.0, stragglers=None, since=0):
    """The slow nodes after each second. `work` is a function of the time."""
    stragglers = stragglers or Stragglers()
    seen = []
    for now in range(since, since + seconds):
        stragglers.observe(now, int(now / step_seconds), step_seconds, work(now))
        seen.append(stragglers.slow)
    return seen


def changes(seen):
    return [now for now, (before, after) in enumerate(itertools.pairwise(seen), 1) if before.keys() != after.keys()]


@pytest.mark.parametrize(("step_seconds", "named_at"), [(2.0, 60), (30.0, 300)])
def test_one_of_two_nodes_is_slow_after_both_a_minute_and_ten_steps(step_seconds, named_at):
    seen = watch(400, lambda _: {"a": step_seconds / 2, "b": step_seconds}, step_seconds)
    assert changes(seen) == [named_at] and seen[-1] == {"b": Slowness(2.0, step_seconds / 2)}


@pytest.mark.parametrize(
    "work",
    [
        lambda _: {"a": 1.0, "b": 1.25},
        lambda _: {"a": 0.05, "b": 0.2},
        lambda _: {"a": 0.0, "b": 1.0},
        lambda now: {"a": 1.0, "b": 2.0 if now % 100 < 50 else 1.0},
        lambda now: {"a": 1.0 + now / 100, "b": 1.0 + now / 100},
    ],
    ids=["a little slower", "little of a step", "not measured", "spells", "all slow down"],
)
def test_no_node_is_slow(work):
    assert not any(watch(600, work))


def test_a_node_near_the_limit_stays_slow_until_it_has_clearly_recovered():
    seen = watch(900, lambda now: {"a": 1.0, "b": 1.5 if now < 100 else (1.1, 1.35)[now // 20 % 2] if now < 600 else 1})
    assert changes(seen) == [60, 659]


def test_a_gap_is_no_evidence_and_a_node_that_has_gone_is_forgotten():
    stragglers, work = Stragglers(), lambda _: {"a": 1.0, "b": 2.0}
    watch(10, work, stragglers=stragglers)
    seen = watch(60, work, stragglers=stragglers, since=1000)
    assert not seen[0] and seen[-1]
    assert watch(1, lambda _: {"a": 1.0}, stragglers=stragglers, since=1060) == [{}]
    assert watch(70, work, stragglers=stragglers, since=1061)[-1]
    stragglers.reset()
    assert not stragglers.slow and not any(watch(60, work, stragglers=stragglers, since=1131))


@pytest.mark.parametrize("seed", range(20))
def test_the_slow_nodes_among_noisy_ones_are_named_once(seed):
    rng = random.Random(seed)
    nodes = [str(number) for number in range(rng.choice([2, 3, 4, 9, 64]))]
    factors = {node: rng.uniform(1.6, 4) for node in rng.sample(nodes, rng.randint(0, len(nodes) // 2))}

    def noise():
        return 3 if rng.random() < 0.02 else rng.uniform(0.95, 1.05)

    seen = watch(300, lambda _: {node: factors.get(node, 1) * noise() for node in nodes}, 4.0)
    assert all(before.keys() <= after.keys() for before, after in itertools.pairwise(seen))
    assert {node: slowness.ratio for node, slowness in seen[-1].items()} == pytest.approx(factors, rel=0.35)


@pytest.mark.parametrize(
    ("excesses", "slots", "sizes", "leaving"),
    [
        ({"a": 2.0}, 4, range(1, 5), "a"),  # 3 s now, and 4/3 s on three nodes
        ({"a": 0.4}, 4, range(1, 5), ""),
        ({"a": 0.4}, 5, range(1, 5), "a"),  # a spare takes its place
        ({"a": 2.0}, 4, [4], ""),
        ({"a": 2.0, "b": 1.9}, 5, [4], ""),  # b would set nearly the same pace
        ({"a": 2.0, "b": 1.9}, 4, range(1, 5), "ab"),
        ({"a": 2.0, "b": 0.4}, 4, range(1, 5), "a"),
        ({}, 4, range(1, 5), ""),
    ],
)
def test_a_node_is_left_where_that_pays(excesses, slots, sizes, leaving):
    slow = {node: Slowness(1 + excess, excess) for node, excess in excesses.items()}
    step_seconds = 1 + max(excesses.values(), default=0)
    assert worth_leaving(slow, dict.fromkeys("abcde"[:slots], 1), step_seconds, 4, sizes, 12) == set(leaving)


def seconds_without(nodes, slots, factors, sizes, micro_batches):
    staying = [node for node in slots if node not in nodes]
    fitting = [size for size in sizes if size <= sum(slots[node] for node in staying)]
    if not fitting:
        return math.inf
    return math.ceil(micro_batches / max(fitting)) * max(factors.get(node, 1) for node in staying)


def test_the_choice_gains_a_tenth_and_no_other_gains_a_tenth_more():
    rng = random.Random(0)
    for _ in range(500):
        slots = {node: rng.choice([1, 2, 8]) for node in "abcdef"[: rng.randint(2, 6)]}
        factors = {node: rng.uniform(1.3, 5) for node in rng.sample(list(slots), rng.randint(1, len(slots) - 1))}
        total, micro_batches = sum(slots.values()), rng.randint(1, 64)
        sizes = rng.sample(range(1, total + 1), rng.randint(1, total))
        job = (slots, factors, sizes, micro_batches)
        now = seconds_without((), *job)
        usual = now / max(factors.values())
        slow = {node: Slowness(factor, (factor - 1) * usual) for node, factor in factors.items()}

        chosen = worth_leaving(slow, slots, now, max(sizes), sizes, micro_batches)
        then = seconds_without(chosen, *job)
        others = [nodes for number in range(len(slow) + 1) for nodes in itertools.combinations(slow, number)]
        assert chosen <= slow.keys() and (not chosen or then * 1.0999 <= now)
        assert then <= 1.1001 * min(seconds_without(nodes, *job) for nodes in others)
