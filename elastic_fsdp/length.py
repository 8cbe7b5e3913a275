"""A run's length in epochs or tokens, as its number of steps."""

import math
import time
from fractions import Fraction
from typing import Any

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.locate import open_checkpoint, open_storage
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cluster.driver.preflight import newest_readable, running_users_code
from elastic_fsdp.cluster.driver.takeover import SILENCE_SECONDS, sight
from elastic_fsdp.config import Config
from elastic_fsdp.data.build import build_training
from elastic_fsdp.data.fingerprint import terms_after
from elastic_fsdp.data.mixture import Mixture, sources_of
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.data.terms import Terms, under
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.recipe import Program, Recipe


def config_for(recipe: Program, *, epochs: float | None = None, tokens: float | None = None, **settings: Any) -> Config:
    """Return a `Config` of these settings, whose `steps` end the run once it has trained on so much data.

    It calls `recipe.data`, and reads the run's newest checkpoint, so call it for each job. The steps that the run has
    made count with the `global_batch` that they had. Samples that a rollback left out do not count. A training
    function is refused, since only its workers know its data.

    Args:
        epochs: Passes over a dataset that has a length.
        tokens: Samples times the `seq_len` attribute of the dataset, or of all sources of a mixture.
    """
    amounts = [amount for amount in (epochs, tokens) if amount is not None]
    if len(amounts) != 1 or "steps" in settings or not 0 < amounts[0] < math.inf:
        raise ConfigError("give the length as one of epochs and tokens, above 0, and without steps")
    if not isinstance(recipe, Recipe):
        raise ConfigError(
            "a training function builds its data on the workers, so epochs and tokens cannot be turned into steps. "
            "Give steps: epochs * len(data) / global_batch, or tokens / (seq_len * global_batch). The loop may also "
            "end the run itself, as with `if step.epoch == 3: break`"
        )
    config = Config(steps=1, **settings)
    _refuse_to_overtake(RunLog(open_storage(config.run)), config)
    step, position, terms = progress(config)
    with under(terms), running_users_code(config, lambda _: None):  # The job repeats the notices.
        data = build_training(recipe.data, config.seed)
    amount = Fraction(str(amounts[0]))  # As written: 0.1 epochs of 1,000 samples are not 101.
    samples = amount * _samples_in_epoch(data) if tokens is None else amount / _tokens_in_sample(data)
    offset = position.offset
    trained = offset - sum(min(stop, offset) - min(start, offset) for start, stop in position.skipped)
    return config.model_copy(update={"steps": step + max(0, math.ceil((samples - trained) / config.global_batch))})


def progress(config: Config) -> tuple[int, Position, Terms]:
    """The step, the position and the terms from which the job will go on."""
    log = RunLog(open_storage(config.run))
    if config.branch_from and not log.state.ever_committed:
        with open_checkpoint(config.branch_from, config.branch_step) as checkpoint:
            return _read(checkpoint)
    _, newest, _ = newest_readable(log)
    return _read(newest) if newest else (0, Position(), Terms())


def _read(checkpoint: Checkpoint) -> tuple[int, Position, Terms]:
    info = checkpoint.manifest.info
    position = Position.from_state(checkpoint.read([("engine",)])["engine",]["position"])
    return info["step"], position, terms_after(info["data"])


def _refuse_to_overtake(log: RunLog, config: Config) -> None:
    """A running job makes more steps before it hands over, which cannot be counted if they are of another size."""
    driver = log.state.driver
    if driver is None or driver.settings.get("global_batch") == config.global_batch or not (seen := sight(log)):
        return
    time.sleep(SILENCE_SECONDS)
    log.refresh()
    if sight(log, seen) not in (None, seen):
        raise ConfigError(
            f"a job on {seen.host} is training {config.run}, perhaps with another global_batch, so the steps that are "
            "left cannot be counted; end it with `elastic-fsdp stop` first"
        )


def _samples_in_epoch(data: Any) -> int:
    if isinstance(data, Mixture):
        data, *others = data.sources.values()
        if others:
            raise ConfigError("a mixture has no epochs, since each source has its own; give tokens or steps")
    if not hasattr(data, "__len__"):
        raise ConfigError("a stream has no known length, and so no epochs; give steps")
    return len(data)


def _tokens_in_sample(data: Any) -> int:
    lengths = [getattr(source, "seq_len", None) for source in sources_of(data).values()]
    if not all(isinstance(length, int) and length > 0 for length in lengths) or len(set(lengths)) > 1:
        raise ConfigError(
            "the samples are not known to have one number of tokens; give epochs or steps, use token files or --pack "
            "with one --seq-len, or give your dataset an attribute seq_len"
        )
    return int(lengths[0] or 0)
