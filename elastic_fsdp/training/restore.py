"""Resuming from a checkpoint or a snapshot, and the check that the driver makes before any worker starts."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.state import (
    Key,
    Stored,
    differences,
    finish_model,
    is_extra_state,
    layout_of,
    model_state,
    read_model,
)
from elastic_fsdp.config import Change, Config
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.order.position import LanePlace, Position
from elastic_fsdp.distributed.collectives import raise_on_all_ranks
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import CheckpointError, ResumeMismatch
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.text import listing
from elastic_fsdp.training.extras import read_extras
from elastic_fsdp.training.model import buffer_diff, factory, meta_init
from elastic_fsdp.training.model.adapters import other_scaling
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.module_state import ModuleState, read_record
from elastic_fsdp.training.optim.container import Notify, Optimizers

STATE_VERSION = 1  # Of the entries that only training reads: schedules, extras and the position in the data.
_MAX_DRIVER_BYTES = 256 * 2**20  # Of parameters that a factory puts in host memory despite the meta device.


def check_resume(recipe: Recipe, config: Config, checkpoint: Checkpoint) -> list[str]:
    """How the recipe's model differs from the checkpoint's. Empty also where only a worker can build the model."""
    try:
        with (
            seeded(config.seed, 0, 0, "model"),
            warnings.catch_warnings(action="ignore"),
            factory.without_cuda(),
            factory.parameter_limit(_MAX_DRIVER_BYTES),
            torch.device("meta"),
        ):
            model = factory.call_factory(recipe, config.seed)
            stored = Stored.of(checkpoint)
            buffer_diff.resize(model, read_record(stored).get("resized", ()), stored, torch.device("meta"))
            state = model_state(model)
            heads, scaling = _other_heads(model, stored), other_scaling(model, stored)
    except (Exception, factory.NeedsCuda, factory.TooLarge):
        return []
    return scaling or differences(state, stored) or heads


def refuse_or_allow(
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
        for line in found.get(kind, ()):
            notify(f"resuming with changed {kind}, as allowed: {line}")


def _other_heads(model: Any, stored: Stored) -> list[str]:
    """Another number of attention heads changes a transformers model, but often none of its shapes."""
    if ("export", "hf") not in stored.entries or not hasattr(getattr(model, "config", None), "attribute_map"):
        return []
    name = model.config.attribute_map.get("num_attention_heads", "num_attention_heads")
    before = json.loads(stored.read([("export", "hf")])["export", "hf"]["config"]).get(name)
    now = getattr(model.config, name, before)
    return [] if before in (None, now) else [f"{name} is {before} in the checkpoint and {now} in the model"]


def restore(
    checkpoint: Checkpoint,
    config: Config,
    sharded: ShardedModel,
    modules: ModuleState,
    optimizers: Optimizers,
    loader: Loader,
    build_extras: Callable[[], dict[str, Any]],
    notify: Notify,
    *,
    trains: bool,
) -> tuple[int, dict[str, Any]]:
    """Load all of a rank's state. Returns the step, and the engine's own record. It is collective.

    Unless the rank `trains`, what cannot change an evaluation is left out.
    """
    stored = Stored.of(checkpoint)
    allow_model = "model" in config.allow_changes
    allow_hyperparameters = "hyperparameters" in config.allow_changes or config.branch_from is not None
    # Reading may fail on one rank alone, so it makes no collective.
    with raise_on_all_ranks():
        if ("engine",) not in stored.entries:
            raise CheckpointError("this checkpoint was not saved by a run; start from it with init_from")
        header = stored.read([("engine",), ("step",), ("frozen",)])
        record, step = header["engine",], header["step",]
        if record["version"] > STATE_VERSION:
            raise CheckpointError(f"the training state has version {record['version']}; upgrade elastic-fsdp")
        lanes = stored.read([("lanes", lane) for lane in loader.lanes if ("lanes", lane) in stored.entries])
        places = {int(key[1]): LanePlace(*place) for key, place in lanes.items()}
        position = replace(Position.from_state(record["position"]), lanes=places)
        saved_modules = modules.read(stored)
        modules.resize(saved_modules, stored)
    state = model_state(sharded.model)
    with raise_on_all_ranks():
        changes = listing(differences(state, stored), separator="; ")
        if changes and not allow_model:
            raise ResumeMismatch(
                f"the model differs from the checkpoint's: {changes}. Put the model back, start a new run with "
                "init_from, or pass --allow-changes model to load what fits"
            )
        loaded_optimizers = optimizers.read_settings(stored, allowed=allow_hyperparameters)
        if trains or loader.tells_epochs:
            loader.resume(step, position, checkpoint.manifest.info.get("data"))  # It fetches while the weights load.

        fitting = [name for name, value in state.items() if _fits(("model", name), value, stored)]
        state.update(read_model(state, stored, fitting))
        misfits = state.keys() - fitting
        optimizers.read_state(stored, loaded_optimizers, sharded.parameters.keys() - misfits, trains=trains)
        loaded_extras = read_extras(stored, sharded)

    # From here on, the user's code runs, on all ranks together.
    if changes:
        notify(f"the model has changed, and only what fits was loaded: {changes}")
    non_persistent = modules.load_buffers(saved_modules)
    meta_init.initialize(sharded, [*(state[name] for name in fitting), *non_persistent], config.seed)
    finish_model(sharded.model, state)
    optimizers.reset()
    extras = {name: extra for name, extra in build_extras().items() if hasattr(extra, "state_dict")}
    if dropped := [name for name in loaded_extras if name not in extras]:
        if not allow_model:
            raise ResumeMismatch(
                f"the checkpoint has extras or tracked objects that the code lacks: {listing(dropped)}. Put them "
                "back, or pass --allow-changes model to drop their state"
            )
        notify(f"dropped the state of {listing(dropped)}")
    modules.load_attributes(saved_modules, edited=bool(changes))
    optimizers.load_frozen(header["frozen",], notify)
    with modules.running_extras(), modules.shards.running():
        for name, extra in extras.items():
            if name in loaded_extras:
                extra.load_state_dict(loaded_extras[name])
            else:
                notify(f"the state of {name!r} is not in the checkpoint, so it starts afresh")
    modules.check_rewiring(saved_modules)
    optimizers.load(loaded_optimizers, step, allowed=allow_hyperparameters, notify=notify)
    return step, record


def _fits(key: Key, value: Any, stored: Stored) -> bool:
    return key in stored.entries and (stored.entries[key] == layout_of(value) or is_extra_state(str(key[1])))
