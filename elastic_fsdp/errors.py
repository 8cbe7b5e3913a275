"""Error types. Each message names the cause and the fix, so the commands print it without a traceback."""


class ElasticError(Exception):
    """Base of every error that this package raises on purpose."""

    exit_status = 1
    retryable = False
    """Whether the same operation may succeed later with nothing changed."""


class ConfigError(ElasticError, ValueError):
    """A setting or flag is wrong, or cannot be honoured on this cluster."""

    exit_status = 2


class RecipeError(ElasticError):
    """The recipe cannot be imported, breaks its contract, or builds something that cannot be trained."""


class DataError(ElasticError):
    """The training data is missing or malformed."""


class StorageError(ElasticError):
    """The storage refused a request, and will again: a missing bucket or wrong credentials, say."""


class StorageUnavailable(StorageError):
    """The storage did not answer in time. This says nothing about what it holds."""

    retryable = True


class ObjectMissing(StorageError):
    """The storage answered that an object does not exist, or ends before the bytes that were asked for."""


class CheckpointError(ElasticError):
    """A checkpoint cannot be found, written or understood."""


class CheckpointDamaged(CheckpointError):
    """A checkpoint's bytes are missing, or are not those that were written."""


class FrozenDamaged(CheckpointDamaged):
    """The damage is in frozen weights, and so in every checkpoint that shares them."""


class ResumeMismatch(CheckpointError):
    """The checkpoint belongs to another model, dataset or seed."""


class TrainingFailed(ElasticError):
    """The same fault came back with no progress in between. The message holds the root cause."""


class Stopped(ElasticError):
    """The run was stopped on request before it reached its last step. The same call resumes it."""

    exit_status = 3


class TakenOver(ElasticError):
    """A newer driver has claimed the run, so this one may commit nothing more."""

    exit_status = 4
