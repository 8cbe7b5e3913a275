"""Options: typed names that a flag or a key of the settings file can set."""

import argparse
import dataclasses
import enum
import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from elastic_fsdp.config import Config
from elastic_fsdp.errors import ConfigError, RecipeError
from elastic_fsdp.flags.training_function import job_parameter, read_signature
from elastic_fsdp.paths import anchor

REQUIRED = inspect.Parameter.empty
_METAVARS = {
    "run": "DIR|URL",
    "branch_from": "RUN",
    "workers": "N|MIN:MAX",
    "checkpoint_every": "STEPS|TIME",
    "init_from": "SOURCE",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    annotation: Any
    default: Any
    help: str

    def add_to(self, group: Any) -> None:
        """Add the flag to an argparse group. It only collects text, which is read like a file's values."""
        add = functools.partial(group.add_argument, dest=self.name, default=argparse.SUPPRESS)
        text = f"{' '.join(self.help.split())} {self._default_note()}".strip().replace("%", "%%")
        if self._types == [bool]:
            add(flag(self.name), nargs="?", const="true", metavar="true|false", help=text)
            add(flag(f"no_{self.name}"), action="store_const", const="false", help=argparse.SUPPRESS)
        elif self._is_collection:
            add(flag(self.name), nargs="*", action="extend", metavar=self._metavar(), help=text)
        elif self._is_text_or_pairs:
            add(flag(self.name), nargs="+", metavar=self._metavar(), help=text)
        else:
            add(flag(self.name), metavar=self._metavar(), help=text)

    def normalize(self, value: Any) -> Any:
        """Bring what was typed into the form of the annotation: None, a list or a dict."""
        if value is None and self._is_collection and self.default is not None:
            value = []  # a YAML key whose items are all commented out
        words = value if isinstance(value, list) else [value]
        if not all(isinstance(word, str) for word in words):
            return value
        if type(None) in _union_members(self.annotation) and words in (["None"], ["none"], ["null"]):
            return None
        is_record = any(dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields") for kind in self._types)
        if (self._is_collection or is_record) and len(words) == 1 and words[0].startswith(("{", "[")):
            try:
                return json.loads(words[0])
            except ValueError as error:
                raise ConfigError(f"{flag(self.name)} is not valid JSON ({error})") from None
        if self._is_text_or_pairs:
            return words[0] if len(words) == 1 else words
        if self._is(Mapping):
            if wrong := [word for word in words if "=" not in word]:
                raise ConfigError(f"{flag(self.name)} is {wrong[0]!r}; give {self._metavar()}")
            return dict(word.split("=", 1) for word in words)
        if self._is(Sequence, Set):
            # Free text may hold commas of its own.
            free = any(kind in (str, Path) for item in get_args(self._types[0]) for kind in _union_members(item))
            return words if free else [part for word in words for part in word.split(",")]
        return value

    def validate(self, value: Any, label: str) -> Any:
        """Convert `value` to the annotated type. `label` says where it came from, for the error."""
        try:
            adapter = TypeAdapter(self.annotation)
        except PydanticUserError:
            raise RecipeError(f"{label} cannot be set: no {self.annotation} can be made from text") from None
        if self._is(Path) and "://" in str(value):
            raise ConfigError(f"{label} is a URL, but the recipe takes a Path; declare the parameter as str")
        if isinstance(value, str):  # pydantic does not match text against numeric choices
            value = next((choice for choice in _choices(self.annotation) if _spell(choice) == value), value)
        try:
            return _anchored(adapter.validate_python(value))
        except ValidationError as error:
            raise ConfigError(explain(error.errors()[0], label, value)) from None

    @property
    def _types(self) -> list[Any]:
        return [kind for kind in _union_members(self.annotation) if kind is not type(None)]

    @property
    def _is_collection(self) -> bool:
        return self._is(Mapping) or self._is(Sequence, Set)

    @property
    def _is_text_or_pairs(self) -> bool:
        """Whether it is one word, or several that its own validator turns into a dict."""
        return self._types == [str, dict[str, str]]

    def _is(self, *bases: type) -> bool:
        """Whether every type that the option takes, besides None, is one of `bases`."""
        origins = [get_origin(kind) or kind for kind in self._types]
        return all(isinstance(kind, type) and issubclass(kind, bases) and kind not in (str, bytes) for kind in origins)

    def _metavar(self) -> str:
        if self._is(Mapping):
            return "JSON" if get_origin((get_args(self._types[0]) or [None])[-1]) is dict else "KEY=VALUE"
        if self._is_text_or_pairs:
            return "[NAME=]PATH"
        kinds = self._types
        if self._is(Sequence, Set) and get_args(kinds[0]):
            kinds = _union_members(get_args(kinds[0])[0])
        if choices := _choices(kinds[0]):
            return "{" + ",".join(map(_spell, choices)) + "}"
        names = {int: "N", float: "X", Path: "PATH"}
        return _METAVARS.get(self.name) or names.get(kinds[0]) or self.name.rpartition("_")[2].upper()

    def _default_note(self) -> str:
        if self.default is REQUIRED:
            return "(required)"
        if self.default is None or (isinstance(self.default, Mapping | Sequence) and not self.default):
            return ""
        return f"(default: {_spell(self.default)})"


def config_options() -> dict[str, Option]:
    options = {}
    for name, field in Config.model_fields.items():
        default = REQUIRED if field.is_required() else field.default
        options[name] = Option(name, field.annotation, default, field.description or "")
    return options


def function_options(function: Callable[..., Any], title: str) -> dict[str, Option]:
    """Return an option for each parameter of a function, other than its job, with its help from the docstring."""
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    described = {item.arg_name: item.description for item in docstring.params}
    signature = read_signature(function, title)
    job = job_parameter(signature, title)
    options = {}
    for number, (name, parameter) in enumerate(signature.parameters.items()):
        if name == job or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        annotation, default = parameter.annotation, parameter.default
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise RecipeError(f"{name} of {title} is positional-only, so it cannot be a flag; remove the /")
        if annotation is parameter.empty:
            if default is REQUIRED and name not in Config.model_fields:
                hint = "" if number else f". If it is the job of a training function, write {name}: Job"
                raise RecipeError(f"{name} of {title} needs a type to become a flag, such as {name}: float{hint}")
            annotation = _type_of(default)
        options[name] = Option(name, annotation, default, described.get(name) or "")
    return options


def _type_of(default: Any) -> Any:
    """Infer the type of a parameter that has no annotation from its default."""
    if type(default) is dict and default:
        return types.GenericAlias(dict, (_common_type(default), _common_type(default.values())))
    if type(default) is list and default:
        return types.GenericAlias(list, _common_type(default))
    if type(default) is tuple and default:
        return types.GenericAlias(tuple, (_common_type(default), ...))
    if isinstance(default, Path):
        return Path
    return str if default is None else type(default)


def _common_type(items: Any) -> Any:
    kinds = {Any if item is None else _type_of(item) for item in items}
    if kinds == {int, float}:
        return float
    return kinds.pop() if len(kinds) == 1 else Any


def explain(error: Mapping[str, Any], label: str, value: Any) -> str:
    """Turn one of pydantic's errors into a sentence."""
    if error["type"] == "value_error":
        return f"{label} {error['ctx']['error']}".strip()
    shown = " ".join(map(str, value)) if isinstance(value, list) else value
    message = error["msg"].partition(", unable to")[0]
    if message.startswith("Input should"):
        return f"{label} is {shown!r}, but {message.removeprefix('Input ')}"
    return f"{label} is {shown!r}: {' '.join(map(str, error['loc']))} {message[0].lower()}{message[1:]}"


def _union_members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _union_members(get_args(annotation)[0])
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return [kind for member in get_args(annotation) for kind in _union_members(member)]
    return [annotation]


def _choices(annotation: Any) -> list[Any]:
    choices: list[Any] = []
    for kind in _union_members(annotation):
        if get_origin(kind) is Literal:
            choices += get_args(kind)
        elif isinstance(kind, enum.EnumMeta):
            choices += list(kind)
    return choices


def _spell(value: Any) -> str:
    """Return a value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return " ".join(map(_spell, value))
    if isinstance(value, enum.Enum):
        return value.name
    return str(value).lower() if isinstance(value, bool) else str(value)


def _anchored(value: Any) -> Any:
    if isinstance(value, Path):
        return Path(anchor(value))
    return type(value)(map(_anchored, value)) if type(value) in (list, tuple) else value
