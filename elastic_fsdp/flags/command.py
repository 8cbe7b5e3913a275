"""The train command's arguments. A flag wins over the settings file, and that over the default."""

import argparse
import difflib
import functools
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import Field, ValidationError

from elastic_fsdp.config import Config, Count
from elastic_fsdp.errors import ConfigError, RecipeError
from elastic_fsdp.flags.options import REQUIRED, Option, config_options, explain, flag, function_options
from elastic_fsdp.flags.recipe_import import imported, users_code
from elastic_fsdp.flags.run_commits import commits_of_run
from elastic_fsdp.flags.settings_file import read_settings
from elastic_fsdp.flags.training_function import job_parameter, read_signature, with_flags
from elastic_fsdp.paths import anchor, in_job_copy
from elastic_fsdp.recipe import Program, Recipe
from elastic_fsdp.text import step_or_directory

_BUILT_IN = {name: f"elastic_fsdp.recipes:{name}" for name in ("gpt", "huggingface", "llama")}
# The heading in --help above the setting that begins each part of Config.
_HEADINGS = {"run": "training", "precision": "computing", "workers": "cluster", "checkpoint_every": "checkpoints"}
# A check writes no run, and chooses its own few steps. A recipe may still build its schedule from `steps`.
_CHECK_DEFAULTS = {"run": "/unused", "steps": 1000}
# These are no settings, so that a recipe's parameters of the same names stay its own.
_LENGTHS = (
    Option(
        "epochs",
        Annotated[float, Field(gt=0, allow_inf_nan=False)],
        None,
        "Passes over a Recipe's data, in place of --steps.",
    ),
    Option(
        "tokens", Annotated[Count, Field(gt=0)], None, "Tokens to train on, such as 2e9 or 300B, in place of --steps."
    ),
)
# The flags that have the command do something else than train.
_MODES: dict[str, dict[str, Any]] = {
    "check": {
        "action": "store_true",
        "help": "Do not train: compare a few steps with a plain PyTorch loop and across a resize, and exit with 0 or "
        "1. It needs no Ray, no --run and no --steps.",
    },
    "eval_only": {
        "nargs": "?",
        "const": "latest",
        "type": step_or_directory,
        "metavar": "STEP|best",
        "help": "Do not train: evaluate one of the run's checkpoints, by default the latest, and print the metrics. It "
        "writes nothing to the run, and needs no --steps.",
    },
}


@dataclass(frozen=True)
class Command:
    recipe: Program
    config: Config
    check: bool
    eval_only: int | str | None = None  # The checkpoint to evaluate, as `ElasticTrainer.evaluate` takes it.


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            prog="python -m elastic_fsdp.train",
            usage="%(prog)s --run DIR|URL (--steps N | --epochs X | --tokens N) [flags]",
            description="Train with FSDP on Ray. The same command resumes the run, on any number of workers. It joins "
            "the cluster that it is submitted to or that RAY_ADDRESS names, and otherwise starts a local one. "
            "--in-process trains without Ray, for debugging.",
            epilog="--no-NAME turns a switch off. Exit status: 0 the run has reached --steps, 1 it failed, 2 a "
            "setting is wrong, 3 it was stopped on request, 4 a newer driver took it over.",
            allow_abbrev=False,
            add_help=False,
        )
        self.add_argument("-h", "--help", action="store_true", help="Show the flags, with those of the recipe.")
        self.add_argument(
            "--config", metavar="FILE", help="YAML, JSON or TOML with a key for any flag. Flags win over it."
        )
        self.add_argument(
            "--recipe",
            metavar="llama|FILE.py:NAME|MODULE:NAME",
            help="A Recipe, a function that returns one, or a training function, whose first parameter is job. A "
            "function's typed parameters become flags. By default a byte-level GPT; with --model NAME, that Hugging "
            "Face model. llama pre-trains a Llama.",
        )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message.removeprefix('argument ')}; see --help")


def parse(arguments: Sequence[str]) -> tuple[Program, Config]:
    """Return the recipe or training function, and the settings. There is no --check or --eval-only."""
    command = parse_command(arguments, offer_modes=False)
    return command.recipe, command.config


def parse_command(arguments: Sequence[str], *, offer_modes: bool = True) -> Command:
    """Raises an ElasticError for bad input, and SystemExit after --help."""
    arguments = [re.sub(r"^--[\w-]+", lambda match: match[0].replace("_", "-"), word) for word in arguments]
    # Which other flags exist depends on the recipe, so --recipe and --config are read first.
    first, rest = _Parser().parse_known_args(arguments)
    in_file = {} if first.config is None else read_settings(first.config)
    has_model = "model" in in_file or any(word.partition("=")[0] == "--model" for word in rest)
    spec = in_file.pop("recipe", None) or ("huggingface" if has_model else "gpt")
    spec = str(spec) if first.recipe is None else first.recipe
    spec = _BUILT_IN.get(spec, spec)

    with imported(spec) as target:
        settings = config_options()
        parameters = {} if isinstance(target, Recipe) else function_options(target, spec)
        # A recipe's own flag of the same name comes first.
        if "export" in parameters:  # Recipes may be older than this setting.
            del settings["export"]
        modes = [name for name in _MODES if offer_modes and name not in parameters]
        check = "check" in modes and "--check" in rest
        # A parameter that is named like a setting gets that setting's value, and its default becomes the setting's.
        shared = [option for name, option in parameters.items() if name in settings]
        defaults = {option.name: option.default for option in shared if option.default not in (REQUIRED, None)}
        defaults = (_CHECK_DEFAULTS if check else {}) | defaults
        settings |= {name: replace(settings[name], default=default) for name, default in defaults.items()}
        recipe_options = {name: option for name, option in parameters.items() if name not in settings}
        lengths = {option.name: option for option in _LENGTHS if option.name not in parameters}
        options = settings | lengths | recipe_options

        parser = _parser(settings, lengths, recipe_options, spec, target, modes)
        if first.help:
            parser.print_help()
            raise SystemExit(0)
        namespace, unknown = parser.parse_known_args(arguments)
        _refuse_unknown(unknown, in_file, options, first.config, spec, modes)
        eval_only = namespace.eval_only if "eval_only" in modes else None
        if check and eval_only is not None:
            raise ConfigError("--check and --eval-only each replace the training; keep one")
        flags = {name: value for name, value in vars(namespace).items() if name in options}
        if flags.keys() & {"steps", *lengths}:
            in_file = {name: value for name, value in in_file.items() if name not in ("steps", *lengths)}
        given = {name: options[name].normalize(value) for name, value in (in_file | flags).items()}
        length = _length(given, lengths, parameters, spec)
        runs_steps = eval_only is not None and "steps" not in given
        if length or runs_steps:
            given["steps"] = _CHECK_DEFAULTS["steps"]  # Until the data, or the run, is known.
        missing = [flag(name) for name, option in options.items() if option.default is REQUIRED and name not in given]
        if missing:
            hint = f". If {spec} is a training function, write job: Job" if "--job" in missing else ""
            raise ConfigError(f"{' and '.join(missing)} must be given; see --help{hint}")

        # Where each value came from, for error messages.
        labels = {name: f"the default of {name} in {spec}" for name in defaults}
        labels |= {name: f"{name} in {first.config}" for name in in_file}
        labels |= {name: flag(name) for name in flags}
        config = _config(defaults | {name: value for name, value in given.items() if name in settings}, labels)
        if runs_steps:
            config = _with_runs_steps(config)
        amount = {name: lengths[name].validate(given[name], labels[name]) for name in length}
        values = {option.name: getattr(config, option.name) for option in shared}
        for name, option in recipe_options.items():
            if name in given:
                values[name] = option.validate(given[name], labels[name])
            elif isinstance(option.default, Path):
                values[name] = Path(anchor(option.default))
        with nullcontext() if check else commits_of_run(config):
            recipe = _program(target, values, [option.name for option in shared], spec)
    if amount and not runs_steps and not (check and isinstance(recipe, Recipe)):
        from elastic_fsdp.length import config_for

        config = config_for(recipe, **amount, **config.model_dump(exclude={"steps"}))
    return Command(recipe, config, check, eval_only)


def _with_runs_steps(config: Config) -> Config:
    from elastic_fsdp.checkpoint.run.locate import open_run, open_storage

    driver = open_run(open_storage(config.run)).state.driver
    return config.model_copy(update={"steps": driver.settings.get("steps", config.steps)}) if driver else config


def _program(target: Any, values: Mapping[str, Any], settings: list[str], spec: str) -> Program:
    if isinstance(target, Recipe):
        return target
    if job_parameter(read_signature(target, spec), spec):
        return with_flags(target, values, settings)
    with users_code(f"calling {spec}"):
        made = target(**values)
    title = f"the function that {spec} returned"
    returns_function = inspect.isroutine(made) or isinstance(made, functools.partial)
    if isinstance(made, Recipe) or (returns_function and job_parameter(read_signature(made, title), title)):
        return made
    raise RecipeError(
        f"{spec} returned a {type(made).__name__}; it must return an elastic_fsdp.Recipe, or a training function, "
        "whose first parameter is job"
    )


def _length(given: Mapping[str, Any], lengths: Iterable[str], parameters: Iterable[str], spec: str) -> list[str]:
    """The option that stands in for --steps, if one is given."""
    found = [name for name in lengths if name in given]
    if len(all_given := ["steps"] * ("steps" in given) + found) > 1:
        raise ConfigError(f"{' and '.join(map(flag, all_given))} each give the run's length; keep one")
    if found and "steps" in parameters:
        raise ConfigError(
            f"{spec} takes steps, so they must be known before its data is; give --steps, not {flag(found[0])}"
        )
    return found


def _parser(
    settings: Mapping[str, Option],
    lengths: Mapping[str, Option],
    recipe_options: Mapping[str, Option],
    spec: str,
    target: Any,
    modes: Iterable[str],
) -> _Parser:
    parser = _Parser()
    for name in modes:
        parser.add_argument(flag(name), **_MODES[name])
    for name, option in settings.items():
        if name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[name])
        for each in (option, *(lengths.values() if name == "steps" else ())):
            each.add_to(group)
    summary = (inspect.getdoc(target) or "").partition("\n\n")[0] if recipe_options else None
    group = parser.add_argument_group(f"recipe {spec}".replace("%", "%%"), summary)
    for name, option in recipe_options.items():
        try:
            option.add_to(group)
        except argparse.ArgumentError:
            raise RecipeError(f"the parameter {name} of {spec} clashes with another flag; rename it") from None
    return parser


def _refuse_unknown(
    words: list[str], keys: Iterable[str], options: Iterable[str], file: str, spec: str, modes: Iterable[str]
) -> None:
    def hint(name: str, spell: Any, more: Iterable[str] = ()) -> str:
        close = difflib.get_close_matches(
            name.lstrip("-").replace("-", "_"), [*options, *more, "config", "recipe"], 1, 0.7
        )
        return f"did you mean {spell(close[0])}?" if close else f"--help lists the settings and the flags of {spec}"

    if words and words[0].startswith("-"):
        name = words[0].partition("=")[0]
        raise ConfigError(f"unknown flag {name}; {hint(name, flag, modes)}")
    if words:
        raise ConfigError(f"{words[0]!r} belongs to no flag; quote a glob, or a value that has spaces")
    for name in keys:
        if name not in options:
            raise ConfigError(f"unknown key {name!r} in {file}; {hint(name, str)}")


def _config(values: dict[str, Any], labels: Mapping[str, str]) -> Config:
    try:
        config = Config(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else ""
        raise ConfigError(explain(first, labels.get(name, ""), values.get(name))) from None
    for name, example in (("run", "runs"), ("export", "models")):
        if (place := getattr(config, name)) and "://" not in place and in_job_copy(place):
            raise ConfigError(
                f"--{name} {values[name]} is inside the job's working directory, a temporary copy that Ray deletes; "
                f"give a URL such as s3://bucket/{example}/a, or the absolute path of a shared directory"
            )
    return config
