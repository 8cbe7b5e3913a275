"""Imports the recipe that --recipe names."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from elastic_fsdp.cluster.program.sources import remember
from elastic_fsdp.errors import ConfigError, ElasticError, RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.tracebacks import user_frames, user_traceback


@contextlib.contextmanager
def imported(spec: str) -> Iterator[Any]:
    """Yield the object that `module:name` or `file.py:name` names. After the block, a file's code pickles by value."""
    place, _, name = spec.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"--recipe is {spec!r}; give file.py:name or module:name, such as my_recipe.py:recipe")
    if place.endswith(".py") or os.sep in place:
        with _file_module(place) as module:
            yield _member(module, place, name)
        return
    if not all(part.isidentifier() for part in place.split(".")):
        raise ConfigError(f"--recipe is {spec!r}, but {place!r} is neither a module's name nor a .py file")
    with users_code(f"importing {place}"):
        try:
            module = importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
            raise RecipeError(
                f"--recipe: there is no module {error.name}; install it, or name its file as path/to/file.py:{name}"
            ) from None
    yield _member(module, place, name)


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Turn an exception into a RecipeError that shows the user's frames, and none of ours."""
    try:
        yield
    except ElasticError:
        raise
    except SyntaxError as error:
        raise RecipeError(f"{doing} failed: {error.filename}, line {error.lineno}: {error.msg}") from None
    except Exception as error:
        frames = user_frames(error)
        if isinstance(error, ModuleNotFoundError) and frames:
            where = f"{frames[-1].filename}, line {frames[-1].lineno}"
            raise RecipeError(f"{doing} failed: {where}: {error}; install it on every node") from None
        raise RecipeError(f"{doing} failed:\n{user_traceback(error)}") from None


@contextlib.contextmanager
def _file_module(path: str) -> Iterator[ModuleType]:
    location = os.path.abspath(os.path.expanduser(path))
    # The prefix keeps a file called train.py or random.py from standing in for another module.
    name = "_recipe_" + re.sub(r"\W", "_", os.path.basename(location).removesuffix(".py"))
    spec = importlib.util.spec_from_file_location(name, location)
    if not os.path.isfile(location) or spec is None or spec.loader is None:
        raise RecipeError(
            f"--recipe: there is no Python file {location}; check the path, and with ray job submit "
            "pass its folder as --working-dir"
        )
    folder = os.path.dirname(location)
    unknown_to_workers = folder not in map(os.path.abspath, sys.path)
    if unknown_to_workers:
        sys.path.insert(0, folder)
    before = set(sys.modules)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with users_code(f"importing {path}"):
            spec.loader.exec_module(module)
        yield module
    finally:
        # cloudpickle sends the code itself of a module that is not in sys.modules, so workers need no file.
        del sys.modules[name]
        remember(module)
        if unknown_to_workers:
            for other in [other for other in sys.modules.keys() - before if _is_neighbour(other, folder)]:
                remember(sys.modules.pop(other))


def _is_neighbour(name: str, folder: str) -> bool:
    """Whether the module `name` was imported from `folder`."""
    stem = os.path.join(folder, *name.split("."))
    module = getattr(sys.modules[name], "__dict__", {})
    if module.get("__file__") is None:  # a folder with no __init__.py
        return stem in (module.get("__path__") or ())
    return module["__file__"] in (f"{stem}.py", os.path.join(stem, "__init__.py"))


def _member(module: ModuleType, place: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            offered = [
                key
                for key, value in vars(module).items()
                if not key.startswith("_")
                and (isinstance(value, Recipe) or (inspect.isfunction(value) and value.__module__ == module.__name__))
            ]
            raise RecipeError(f"--recipe: {place} has no {name}; it defines {', '.join(offered) or 'no recipe'}")
        found = getattr(found, part)
    if not isinstance(found, Recipe) and not callable(found):
        raise RecipeError(
            f"--recipe: {name} is a {type(found).__name__}; name a Recipe, or a function that returns one or takes job"
        )
    return found
