"""Calls a recipe's factories of data, and refuses what cannot be trained on."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader, IterableDataset

from elastic_fsdp.data.mixture import ALONE, Mixture
from elastic_fsdp.data.stream.stream import Stream, as_stream
from elastic_fsdp.data.terms import Terms, under
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError
from elastic_fsdp.recipe import Program, Recipe

P = TypeVar("P", bound=Program)


@dataclass(frozen=True)
class Datasets:
    train: Any
    evaluation: Mapping[str, Any]  # By name, which is ALONE for a recipe that has one.
    terms: Terms


@dataclass(frozen=True)
class _Bound:
    factory: Callable[[], Any]
    terms: Terms

    def __call__(self) -> Any:
        with under(self.terms):
            return self.factory()


def bind(recipe: P, terms: Terms) -> P:
    """The recipe, with its data and model built under a job's terms. A function gets those from its generation."""
    if not isinstance(recipe, Recipe):
        return recipe
    eval_data = None if recipe.eval_data is None else _Bound(recipe.eval_data, terms)
    model, data = _Bound(recipe.model, terms), _Bound(recipe.data, terms)
    return cast(P, replace(recipe, model=model, data=data, eval_data=eval_data))


def build_datasets(recipe: Recipe, seed: int) -> Datasets:
    terms = replace(recipe.data.terms) if isinstance(recipe.data, _Bound) else Terms()
    return Datasets(build_training(recipe.data, seed), build_evaluation(recipe.eval_data, seed), terms)


def build_training(factory: Callable[[], Any], seed: int) -> Any:
    return checked_training(_call(factory, seed), "Recipe.data returned")


def checked_training(data: Any, subject: str) -> Any:
    """Return a dataset with an index, a `Mixture` of those, or a `Stream`."""
    if isinstance(data, Mixture):
        for name, source in data.sources.items():
            _check(source, f"the Mixture's source {name!r} is", "mix streams inside one Stream, or index them")
    elif not isinstance(data, Stream):
        if stream := as_stream(data):
            return stream
        _check(data, subject, "return Stream(open_lane), which gives each lane its share of it")
    return data


def build_evaluation(factory: Callable[[], Any] | None, seed: int) -> dict[str, Any]:
    if factory is None:
        return {}
    data = _call(factory, seed)
    sets = dict(data) if has_named_sets(data) else {ALONE: data}
    for name, dataset in sets.items():
        if has_named_sets(data) and not name:
            raise DataError("Recipe.eval_data has a set named ''; give it a name, for its metrics")
        checked_evaluation(dataset, name, "Recipe.eval_data")
    return sets


def checked_evaluation(dataset: Any, name: str, owner: str) -> Any:
    if not isinstance(name, str) or not re.fullmatch("[^/:]*", name):
        raise DataError(f"{owner} has a set named {name!r}; give a name without / or :, for its metrics")
    found = f"{owner}'s set {name!r} is" if name else f"{owner} has"
    _check(dataset, found, "for a stream, make a list of its first samples")
    return dataset


def has_named_sets(data: Any) -> bool:
    return isinstance(data, Mapping) and bool(data) and all(isinstance(name, str) for name in data)


def _call(factory: Callable[[], Any], seed: int) -> Any:
    # Both factories get the same seed everywhere, so that each can take its own part of one random split.
    with seeded(seed, 0, 0, "dataset"):
        return factory()


def _check(dataset: Any, subject: str, advice: str) -> None:
    """Refuse a dataset that cannot be read by index. `advice` is for one that can be iterated."""
    kind = type(dataset)
    found = f"{subject} a {kind.__name__}"
    if isinstance(dataset, DataLoader):
        raise DataError(f"{found}; give its dataset instead, and its collate_fn as collate")
    if isinstance(dataset, str | bytes | os.PathLike):
        raise DataError(f"{found}; return the samples, for example ParquetDataset(path)")
    if isinstance(dataset, Mixture):
        raise DataError(f"{found}, which has no end; give its sources themselves, in one dict by name")
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        keys = ", ".join(map(repr, islice(dataset, 5)))
        raise DataError(f"{found} with the keys {keys}; return one split, whose samples are numbered from 0")
    indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    if isinstance(dataset, IterableDataset | Stream) or (not indexed and hasattr(kind, "__iter__")):
        raise DataError(
            f"{found}, which can only be iterated, but any worker must be able to fetch a sample by its index. Give "
            f"something with __len__ and __getitem__, such as a ParquetDataset, or {advice}"
        )
    if not indexed:
        raise DataError(f"{found}; return something with __len__ and __getitem__")
    if len(dataset) == 0:
        raise DataError(f"{found} with no samples; check its path and its filters")
