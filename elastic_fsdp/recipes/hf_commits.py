"""A recipe is made before its run is known. One that has read the Hub is made again where the run has other commits."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

from elastic_fsdp.data import terms
from elastic_fsdp.data.pretrained import hub_name
from elastic_fsdp.errors import CheckpointError, RecipeError, ResumeMismatch
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.storage.hub import HubName, commits_in, kept_commits

_UNDER_TERMS = ("model", "data", "eval_data")  # A job calls one of these before any other part of its recipe.
_log = logging.getLogger("elastic_fsdp")


def at_runs_commits(make: Callable[..., Recipe], **locations: str | None) -> Recipe:
    """`make(**locations)`, with each name on the Hub as `name@commit`. A location's key is its flag."""
    names = {flag: hub for flag, text in locations.items() if text and (hub := hub_name(text))}
    if not names:
        return make(**locations)
    follower = _Follower(partial(make, **locations), names)
    parts: dict[str, Any] = {name: partial(follower.call, name) for name in _parts(follower.recipe)}
    for name, part in parts.items():
        vars(part).update(getattr(getattr(follower.recipe, name), "__dict__", {}))  # Such as `calls_model_once`.
    return replace(follower.recipe, **parts)


class _Follower:
    def __init__(self, make: Callable[..., Recipe], names: dict[str, HubName]) -> None:
        self._make = make
        self._names = names
        self._id = secrets.token_hex(8)  # A job may have several.
        self._commits: dict[str, str] = {}
        known = commits_in(kept_commits())  # It may read the run, whose errors are no flag's.
        for flag, hub in names.items():
            try:
                self._commits[hub.key] = self._commits.get(hub.key) or known.get(hub.key) or hub.commit
            except CheckpointError as error:
                raise RecipeError(f"--{flag.replace('_', '-')} {hub.name}: {error}") from None
        self.recipe = self._at(self._commits)

    def call(self, part: str, *args: Any) -> Any:
        if part in _UNDER_TERMS:
            self._follow()
        return getattr(self.recipe, part)(*args)

    def _follow(self) -> None:
        commits = {key: terms.kept(key, commit) for key, commit in self._commits.items()}
        if commits != self._commits:
            self.recipe = terms.once((self._id, *commits.values()), partial(self._again, commits))
            self._commits = commits

    def _again(self, commits: dict[str, str]) -> Recipe:
        moved = ", ".join({f"{hub.name}@{commits[hub.key]}": None for hub in self._names.values()})
        _log.warning("the Hub has moved on since this run began, and the run stays with %s", moved)
        recipe = self._at(commits)
        if _parts(recipe) != _parts(self.recipe):
            raise ResumeMismatch(f"the model on the Hub has changed too much since this run began; name it as {moved}")
        return recipe

    def _at(self, commits: dict[str, str]) -> Recipe:
        return self._make(**{flag: f"{hub.name}@{commits[hub.key]}" for flag, hub in self._names.items()})


def _parts(recipe: Recipe) -> list[str]:
    return [field.name for field in fields(recipe) if getattr(recipe, field.name)]
