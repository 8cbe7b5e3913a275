"""The settings of a run."""

import os
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from elastic_fsdp.paths import anchor

Change = Literal["model", "data", "seed", "hyperparameters"]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_POWERS = {"": 0, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12}


def _parse_count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:E\+?\d\d?)?)([KMBGT]?)", value.strip().upper().replace("_", ""))
    if not match or (number := Decimal(match[1]).scaleb(_POWERS[match[2]])) != int(number):
        raise ValueError(f"is {value!r}; give a whole number, such as 5000, 2e9 or 300B")
    return int(number)


Count = Annotated[int, Field(ge=0), BeforeValidator(_parse_count)]


class Config(BaseModel):
    """How to train. Each field is also a flag of `python -m elastic_fsdp.train`."""

    # Inputs are kept out of error messages because a mistaken URL may hold a password.
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True)

    run: str
    """Where the run is stored: a directory that all nodes share, or a URL such as s3://bucket/runs/a."""
    steps: PositiveInt
    """Total number of optimizer steps. Raising it extends a finished run."""
    global_batch: PositiveInt = 32
    """Samples in one step, over all workers."""
    micro_batch: PositiveInt = 4
    """Samples in one forward pass of one worker."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the initial weights, the order of the samples, dropout and augmentation."""
    shuffle: bool = True
    """Visit the samples in a new random order in each epoch."""
    max_grad_norm: _Positive | None = None
    """Clip the gradient to this norm."""
    weight_average: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the weights with this decay, such as 0.999. It is what is evaluated and exported."""
    max_loss_spike: Annotated[float, Field(gt=1, allow_inf_nan=False)] | None = None
    """Roll back, and leave a step's data out, when its loss is this many times the recent median."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. A recipe with eval_data is always evaluated after the last step."""
    early_stop: str | None = None
    """Finish the run once this evaluation metric has stopped improving: NAME if lower is better, else max:NAME."""
    patience: PositiveInt | None = None
    """For early_stop, the number of evaluations in a row without a new best after which the run ends."""

    precision: Literal["fp32", "bf16"] = "fp32"
    """Type of the forward and backward passes. Weights, gradient sums and optimizer state keep theirs."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. auto takes GPUs if the cluster has any when the job starts."""
    exact: bool | None = None
    """Make the weights bit-identical at every world size. By default on for CPU and off for CUDA."""
    shard_size: PositiveInt | None = None
    """Hybrid sharding: shard over groups of this many workers, and replicate between the groups."""
    activation_checkpointing: bool = False
    """Recompute each block's activations in the backward pass instead of keeping them."""
    compile: bool = False
    """Compile each block with torch.compile."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    loaders: NonNegativeInt = 1
    """Processes that prefetch data for each worker. With 0 the worker fetches its own."""

    workers: int | tuple[int, int] = 1
    """Number of workers, or MIN:MAX to follow the cluster."""
    in_process: bool = False
    """Train in the calling process as one worker, without Ray, so that debuggers and profilers work."""
    worker_multiple: PositiveInt = 1
    """Use only world sizes that are a multiple of this."""
    resources: dict[str, _Amount] = {}
    """Ray resources of each worker. By default one CPU, and one GPU on CUDA."""
    node_labels: dict[str, str] = {}
    """Use only nodes that match this Ray label selector."""
    standby: bool = True
    """Keep a spare process for each worker, to take over after a crash."""
    snapshot_every: NonNegativeInt | None = None
    """Steps between in-memory snapshots. By default as often as 3% of the time allows; 0 turns them off."""
    hang_timeout: _Positive | None = None
    """Seconds after which a step counts as hung. By default learned from the step times."""

    checkpoint_every: int | str = "10m"
    """Steps between checkpoints, or a time such as 90s, 10m or 2h."""
    keep: PositiveInt = 3
    """Number of newest checkpoints to keep."""
    keep_every: PositiveInt | None = None
    """Also save every Nth step, and keep it for good."""
    keep_best: str | None = None
    """Also keep the checkpoint with the best evaluation metric: NAME for the lowest, max:NAME for the highest."""
    allow_changes: tuple[Change, ...] = ()
    """Resume although these differ from the checkpoint, taking the new ones."""
    branch_from: str | None = None
    """Begin a new run as a copy of another run's checkpoint, and go on with this recipe's schedule."""
    branch_step: PositiveInt | None = None
    """The step of that checkpoint. By default the latest."""
    init_from: str | None = None
    """Take a new run's initial weights from another run (or RUN#MODEL), a checkpoint, safetensors or a Hub name."""
    init_optimizer: bool = False
    """Take the optimizer state from init_from too."""
    trust_pickles: bool = False
    """Unpickle anything in init_from or a model's initial_weights, which runs code from the file."""
    export: str | None = None
    """When the run finishes, export its last step, or with keep_best its best, to this new folder, file or URL."""

    @property
    def micro_batches(self) -> int:
        """In one step, over all workers."""
        return -(-self.global_batch // self.micro_batch)

    @property
    def min_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[0]

    @property
    def max_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[1]

    @property
    def world_sizes(self) -> tuple[int, ...]:
        """The world sizes that the settings allow, in rising order."""
        sizes = range(self.min_workers, self.max_workers + 1)
        return tuple(n for n in sizes if n % self.worker_multiple == 0 and n % (self.shard_size or 1) == 0)

    @property
    def needs_evaluation(self) -> str | None:
        """The name of a setting that has no effect without one."""
        return next((name for name in ("eval_every", "keep_best") if getattr(self, name) is not None), None)

    @property
    def stop_rule(self) -> str:
        """A run that has ended early goes on when this changes."""
        return f"{self.early_stop}, patience {self.patience}" if self.early_stop else ""

    @property
    def checkpoint_seconds(self) -> float | None:
        """The time between checkpoints, or None where they go by steps."""
        every = self.checkpoint_every
        return None if isinstance(every, int) else float(every[:-1]) * _SECONDS[every[-1]]

    @field_validator("run", "branch_from", "init_from", "export", mode="before")
    @classmethod
    def _check_location(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            if not value.strip():
                raise ValueError("is empty; give a directory or a URL such as s3://bucket/runs/a")
            if "://" in value and re.search(r":.*@", urlsplit(value).netloc + urlsplit(value).path):
                raise ValueError(
                    "holds a password, which would reach logs and manifests; "
                    "pass credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                )
        return value

    @field_validator("run", "branch_from", "export")
    @classmethod
    def _anchor_run(cls, value: str | None) -> str | None:
        if value is None:
            return None
        # Workers start in another directory than the driver.
        return value.rstrip("/") if "://" in value else os.path.abspath(os.path.expanduser(value))

    @field_validator("init_from")
    @classmethod
    def _anchor_init_from(cls, value: str | None) -> str | None:
        paths = (value, value.partition("#")[0]) if value else ()  # As in runs/a#student.
        return anchor(value) if value and any(os.path.exists(os.path.expanduser(path)) for path in paths) else value

    @field_validator("workers", mode="before")
    @classmethod
    def _parse_workers(cls, value: Any) -> Any:
        text = ":".join(map(str, value)) if isinstance(value, tuple | list) else str(value).strip()
        if not re.fullmatch(r"\d+(:\d+)?", text):
            raise ValueError(f"is {value!r}; give a number such as 4, or a range such as 2:8")
        low, *high = map(int, text.split(":"))
        if low < 1:
            raise ValueError(f"is {text}, but a run needs at least 1 worker")
        if high and high[0] < low:
            raise ValueError(f"is {text}, but the minimum comes first; write {high[0]}:{low}")
        return (low, high[0]) if high else low

    @field_validator("checkpoint_every", mode="before")
    @classmethod
    def _parse_interval(cls, value: Any) -> Any:
        match = re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)[smh]", str(value).strip())
        if not match or float(match[1] or match[2]) == 0:
            raise ValueError(f"is {value!r}; give a number of steps above 0, or a time such as 90s, 10m or 2h")
        return int(match[1]) if match[1] else match[0]

    @field_validator("keep_best", "early_stop")
    @classmethod
    def _check_metric(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"((min|max):)?[^:]+", value):
            raise ValueError(f"is {value!r}; give a metric's name, such as loss or max:accuracy")
        return value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.world_sizes:
            steps = f"worker_multiple={self.worker_multiple}"
            steps += f" and shard_size={self.shard_size}" if self.shard_size else ""
            raise ValueError(
                f"no size from {self.min_workers} to {self.max_workers} workers is a multiple of {steps}; widen workers"
            )
        if self.patience and self.early_stop is None:
            raise ValueError("patience has no effect without early_stop; set early_stop, such as to loss")
        if self.early_stop and not (self.patience and self.eval_every):
            raise ValueError("early_stop counts evaluations without a new best; set both eval_every and patience")
        if self.init_optimizer and self.init_from is None:
            raise ValueError("init_optimizer has no effect without init_from; set init_from, or leave it out")
        if self.branch_step and self.branch_from is None:
            raise ValueError("branch_step has no effect without branch_from; set branch_from, or leave it out")
        if self.branch_from == self.run:
            raise ValueError("branch_from is the run itself; give the branch a run of its own")
        if self.export and f"{self.run}/".startswith(f"{self.export.rstrip('/')}/"):
            raise ValueError(f"export would hold the run itself; give it a place of its own, such as {self.run}-model")
        return self
