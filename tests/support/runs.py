"""Run directories with real checkpoints, written in this process as a driver and one worker would."""

import torch

from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.checkpoint.io.staging import Stager
from elastic_fsdp.checkpoint.io.writer import publish, write
from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.storage import Storage


def claim(location, **settings):
    log = RunLog(location if isinstance(location, Storage) else Storage(location))
    log.claim(settings)
    return log


def weights_at(step):
    return torch.arange(12.0).reshape(3, 4) + step


def model_state(model, optimizer=None):
    """A model and its optimizer in the layout of a run's state."""
    state = {("model", name): value for name, value in model.state_dict(keep_vars=True).items()}
    if optimizer:
        names = {parameter: name for name, parameter in model.named_parameters()}
        for parameter, fields in optimizer.state.items():
            state |= {("optimizer", 0, "state", names[parameter], field): value for field, value in fields.items()}
        state["optimizer", 0, "param_groups"] = [
            group | {"params": [names[parameter] for parameter in group["params"]]} for group in optimizer.param_groups
        ]
    return state


def published(storage, step, state=None, metrics=None):
    """Write and publish an attempt. Returns the arguments of its commit."""
    state = (state or {("model", "weight"): weights_at(step)}) | {("step",): step}
    directory, facts = new_directory(step), {"step": step, "world_size": 1, "metrics": metrics or {}}
    receipt = write(Stager().stage(state, 0), storage.child(directory))
    manifest = assemble([receipt], facts)
    checksum = publish(manifest, storage.child(directory))
    return facts | {"directory": directory, "checksum": checksum, "nbytes": manifest.nbytes}


def save(log, step, state=None, metrics=None):
    return log.commit(**published(log.storage, step, state, metrics))


def flip_a_bit(storage, commit):
    """Damage the weights of a checkpoint that holds `weights_at(commit.step)`."""
    values = weights_at(commit.step).numpy().tobytes()
    for name in storage.list(commit.directory):
        data = bytearray(storage.get(name))
        if values in data:
            data[data.index(values) + 5] ^= 1
            storage.put(name, [bytes(data)])
            return
    raise AssertionError(f"{commit.directory} does not hold those weights")


def contents(location):
    storage = Storage(location)
    return {name: storage.get(name) for name in storage.list()}
