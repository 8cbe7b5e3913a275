"""Everything that can be checked before the run is claimed and workers start. Nothing here writes to the run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from elastic_fsdp.checkpoint.format.manifest import wrong_size
from elastic_fsdp.checkpoint.importers import check_source
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.checkpoint.run.retention import metric_of
from elastic_fsdp.cluster.console import notices_to
from elastic_fsdp.cluster.driver.takeover import Sighting, sight
from elastic_fsdp.config import Change, Config
from elastic_fsdp.data.build import bind, build_datasets
from elastic_fsdp.data.changes import changed_files, consequences
from elastic_fsdp.data.fingerprint import (
    by_source,
    describe,
    differences,
    edition_of,
    fingerprint,
    terms_after,
    with_dropped,
)
from elastic_fsdp.data.loader import refuse_other_lanes
from elastic_fsdp.data.stream.checks import vet
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.errors import CheckpointDamaged, ConfigError, DataError, ElasticError, RecipeError, ResumeMismatch
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.storage import Storage
from elastic_fsdp.text import listing
from elastic_fsdp.tracebacks import user_traceback
from elastic_fsdp.training.exact import check_settings
from elastic_fsdp.training.restore import check_resume

_SAMPLE_ORDER = ("seed", "shuffle")
_START = {"init_from", "init_optimizer", "seed"}  # The settings that decide the state at step 0.
_NOT_ANNOUNCED = (
    "run",
    "allow_changes",
    "init_from",
    "init_optimizer",
    "trust_pickles",
    "branch_from",
    "branch_step",
    *_SAMPLE_ORDER,
)
_Newest = tuple[Commit | None, Checkpoint | None, list[tuple[Commit, str]]]


@dataclass(frozen=True)
class Plan:
    log: RunLog
    start: Commit | None
    damaged: list[tuple[Commit, str]]  # Checkpoints after `start`, with what is wrong with them.
    info: dict[str, Any]  # What each manifest records of this job.
    last_device: str | None  # What `start` was trained on.
    same_start: bool  # This job would begin the run as its first job did. A resume need not: it may drop `init_from`.
    commits: list[Commit]  # Those that the log held when the plan was made.
    predecessor: Sighting | None  # A driver that held the run then, and seemed to be alive.
    terms: Terms
    data: Any  # The training data, as the driver has built it, for as long as the plan may be made again.


def refuse_bad_settings(recipe: Recipe, config: Config) -> None:
    check_settings(config)
    for name in ("eval_every", "keep_best"):
        if getattr(config, name) is not None and recipe.eval_data is None:
            raise ConfigError(f"{name} is set, but the recipe has no eval_data; add it, or leave {name} out")


def preflight(recipe: Recipe, config: Config, notify: Callable[[str], None]) -> Plan:
    refuse_bad_settings(recipe, config)
    storage = Storage(config.run)
    storage.check()
    log = RunLog(storage)
    newest = newest_readable(log)
    predecessor = sight(log)

    terms = terms_after(newest[1].manifest.info["data"] if newest[1] else None)
    with running_users_code(config, notify):
        datasets = build_datasets(bind(recipe, terms), config.seed)
        if isinstance(datasets.train, Stream):
            vet(datasets.train, config.micro_batches, config.seed)
        terms.fingerprint = describe(datasets.train, config, terms.edition) | {"kept": terms.kept}
        _check_evaluation(datasets.evaluation, config)
    return _plan(recipe, config, log, newest, terms, datasets.train, predecessor, notify)


def replan(plan: Plan, recipe: Recipe, config: Config, notify: Callable[[str], None]) -> Plan:
    """The plan for the checkpoints that its log holds by now. The data is not read again."""
    if plan.log.commits == plan.commits:
        return plan
    return _plan(recipe, config, plan.log, newest_readable(plan.log), plan.terms, plan.data, plan.predecessor, notify)


def _plan(
    recipe: Recipe,
    config: Config,
    log: RunLog,
    newest: _Newest,
    terms: Terms,
    data: Any,
    predecessor: Sighting | None,
    notify: Callable[[str], None],
) -> Plan:
    start, checkpoint, damaged = newest
    assert terms.fingerprint
    described = with_dropped(terms.fingerprint, checkpoint.manifest.info["data"] if checkpoint else None)
    info: dict[str, Any] = {"config": config.model_dump(mode="json"), "data": described}
    with running_users_code(config, notify):
        if checkpoint is not None:
            saved = checkpoint.manifest.info
            if edition_of(saved["data"]) != terms.edition:
                raise ResumeMismatch(f"another release has begun {config.run} meanwhile; submit the job again")
            if isinstance(data, Stream):
                refuse_other_lanes(saved["data"].get("lanes"), config)
            found = compare(saved, info)
            found["data"] += changed_files(saved["data"], info["data"], data)
            found["model"] = check_resume(recipe, config, checkpoint)
            _refuse_or_allow(found, config, saved["step"], notify)
            for line in consequences(saved["data"], info["data"], data):
                notify(line)
            for line in changed_settings(saved["config"], info["config"]):
                notify(line)
            never_called = any("set_epoch" not in each for each in by_source(saved["data"]).values())
            if never_called and info["data"].get("set_epoch"):
                notify(
                    "the release that saved this run never called the dataset's set_epoch. This one does, so samples "
                    "that depend on the epoch differ from now on"
                )
        elif config.init_from is not None:
            check_source(config.init_from, trust=config.trust_pickles)
    own_start = config.model_dump(mode="json", include=_START)
    last: Mapping[str, Any] = checkpoint.manifest.info if checkpoint else {"began_with": own_start}
    info = info | {"began_with": last.get("began_with")}
    same_start = info["began_with"] == own_start
    return Plan(log, start, damaged, info, last.get("device"), same_start, log.commits, predecessor, terms, data)


def _check_evaluation(sets: Mapping[str, Any], config: Config) -> None:
    for dataset in sets.values():
        fingerprint(dataset)  # Read some of it now, rather than find it broken after the last step.
    metric = metric_of(config.keep_best or "")
    if metric and not any(metric.startswith(f"{name}/") or not name for name in sets):
        raise ConfigError(
            f"keep_best is {config.keep_best!r}, but the recipe evaluates on {listing(sets)}; put the set's name "
            f"before the metric's, as in {next(iter(sets))}/{metric}"
        )


def compare(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[Change, list[str]]:
    old, new = saved["config"], current["config"]
    return {
        "seed": [f"{name} was {old[name]}, and is {new[name]}" for name in _SAMPLE_ORDER if old[name] != new[name]],
        "data": differences(saved["data"], current["data"]),
    }


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def show(name: str, value: Any) -> str:
        return ":".join(map(str, value)) if name == "workers" and isinstance(value, list) else str(value)

    names = [name for name in new if name in old and name not in _NOT_ANNOUNCED and old[name] != new[name]]
    return [f"{name} changes from {show(name, old[name])} to {show(name, new[name])}" for name in names]


def _refuse_or_allow(
    found: Mapping[Change, list[str]], config: Config, step: int, notify: Callable[[str], None]
) -> None:
    if refused := [kind for kind, lines in found.items() if lines and kind not in config.allow_changes]:
        lines = "".join(f"\n  {kind}: {line}" for kind in refused for line in found[kind])
        raise ResumeMismatch(
            f"cannot resume {config.run}, because this job differs from the one that saved step {step}:{lines}\n"
            "Undo the change, start a new run in another location, or resume on purpose with "
            f"--allow-changes {' '.join([*config.allow_changes, *refused])} (allow_changes in Config)."
        )
    for kind in ("seed", "data"):
        for line in found[kind]:
            notify(f"resuming with changed {kind}, as allowed: {line}")


def newest_readable(log: RunLog) -> _Newest:
    """The newest commit whose manifest and sizes are right, and the damaged ones after it. Workers check the bytes."""
    if log.resume_point() is None:
        return None, None, []
    damaged: list[tuple[Commit, str]] = []
    for commit in reversed(log.commits):
        storage = log.storage.child(commit.directory)
        try:
            checkpoint = Checkpoint.open(storage, commit.checksum)
            if problem := wrong_size(checkpoint.manifest.objects, storage.list()):
                raise CheckpointDamaged(f"{storage.uri}/{problem}")
            return commit, checkpoint, damaged
        except CheckpointDamaged as error:
            damaged.append((commit, str(error)))
    raise CheckpointDamaged(
        f"{log.storage.uri} has no good checkpoint, and will not start again from step 0 by itself. Put the files "
        "back, or start a new run in another location." + "".join(f"\n  step {c.step}: {why}" for c, why in damaged)
    )


@contextmanager
def running_users_code(config: Config, notify: Callable[[str], None]) -> Iterator[None]:
    with notices_to(notify), nullcontext() if config.in_process else _users_code():
        yield


@contextmanager
def _users_code() -> Iterator[None]:
    try:
        yield
    except ElasticError:
        raise
    except FileNotFoundError as error:
        raise DataError(f"the recipe's data is missing: {error}. The driver needs it as well as the workers") from None
    except Exception as error:
        raise RecipeError(f"the recipe failed while its data was being checked:\n{user_traceback(error)}") from None
