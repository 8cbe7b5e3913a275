"""Tells a training function from a function that returns a recipe, and gives it the values of its flags."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_args

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe


def read_signature(function: Callable[..., Any], title: str) -> inspect.Signature:
    try:
        try:
            return inspect.signature(function, eval_str=True)
        except NameError:  # Job may be imported under TYPE_CHECKING.
            return inspect.signature(function, eval_str=True, locals={"Job": "Job"})
    except (NameError, AttributeError, TypeError, ValueError) as error:
        raise RecipeError(
            f"the parameters of {title} cannot be read ({error}); import their types at run time"
        ) from None


def job_parameter(signature: inspect.Signature, title: str) -> str | None:
    """The name under which a training function takes the job. With another type, or only a default, `job` is a flag."""
    jobs = [each for each in signature.parameters.values() if _is_job(each)]
    if not jobs:
        return None
    job, first = jobs[-1], next(iter(signature.parameters.values()))
    if job is not first or job.kind > job.POSITIONAL_OR_KEYWORD or job.default is not job.empty:
        raise RecipeError(
            f"{title} seems to take the job as {job.name}, which must then be its first parameter, positional and "
            f"without a default. For a flag of that name, give it a type, such as {job.name}: str"
        )
    if signature.return_annotation is Recipe:
        raise RecipeError(
            f"{title} takes a job, as a training function does, but is declared to return a Recipe. Remove that, or "
            f"give {job.name} a type that makes it a flag, such as {job.name}: str"
        )
    return job.name


def with_flags(function: Callable[..., Any], values: Mapping[str, Any], settings: list[str]) -> Callable[[Any], object]:
    """A function of the job alone. It takes `settings` from the job, so a check never tells it where the run is."""
    return functools.partial(_call, function, {k: v for k, v in values.items() if k not in settings}, settings)


def _call(function: Callable[..., Any], values: Mapping[str, Any], settings: list[str], job: Any) -> object:
    return function(job, **values, **{name: getattr(job.config, name) for name in settings})


def _is_job(parameter: inspect.Parameter) -> bool:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return False
    if parameter.annotation is parameter.empty:
        return parameter.name == "job" and parameter.default is parameter.empty
    # The class is known by its name, since its module loads torch.
    return parameter.annotation == "Job" or any(
        isinstance(kind, type) and f"{kind.__module__}.{kind.__name__}" == "elastic_fsdp.training.job.Job"
        for kind in (parameter.annotation, *get_args(parameter.annotation))
    )
