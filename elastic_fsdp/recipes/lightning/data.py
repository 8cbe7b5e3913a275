"""From a DataModule's or a module's loaders to the datasets and the collate function of a recipe."""

import copy
import fcntl
import functools
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from elastic_fsdp.data.build import build_training
from elastic_fsdp.data.terms import once
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError, RecipeError
from elastic_fsdp.recipes.lightning import hooks
from elastic_fsdp.recipes.lightning.trainer import DataTrainer

log = logging.getLogger(__name__)
Collate = Callable[[Any], Any]


@dataclass(frozen=True)
class Loaded:
    """What is taken from one loader."""

    name: str
    dataset: Any
    collate: Collate


@dataclass(frozen=True)
class Data:
    """The data as one process has built it."""

    datamodule: Any
    train: Loaded
    validation: list[Loaded]
    train_loader: Any  # This and the next are as the user's code has returned them.
    val_loaders: Any
    setup_seed: int | None  # Where the data is another instance's of the module, that of its `setup`.
    first_state: Any  # The DataModule's, which outlives a generation.

    @property
    def length(self) -> int | None:
        dataset = self.train.dataset
        indexed = hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
        return len(dataset) if indexed and not isinstance(dataset, IterableDataset) else None

    def set_up(self, module: Any) -> None:
        """The module that trains must make the same random split as the one that has built the data."""
        with nullcontext() if self.setup_seed is None else seeded(self.setup_seed, 0, 0, "setup"):
            module.setup(stage=hooks.fit_stage(module))


class OnHost:
    """A batch that the engine leaves where it is, for the user's hooks to move."""

    def __init__(self, collate: Collate, samples: Any) -> None:
        self.batch = collate(samples)


class Sources:
    """The user's two factories, what they are known to build, and the data that this process has built last."""

    def __init__(self, module: Callable[[], Any], data: Any) -> None:
        self._module = module
        self._data = data
        self._built: Data | None = None
        with seeded(0, 0, 0, "dataset"):
            sample = module if isinstance(module, type) and hooks.base_of(module) else self._blank_module()
            given = self._given()
        self._name = (sample if isinstance(sample, type) else type(sample)).__name__
        self.of_module = hooks.overridden(sample)
        self._has_datamodule = _is_datamodule(given)
        self.of_datamodule = hooks.overridden(given) if self._has_datamodule else frozenset()
        with_loaders = self.of_datamodule if self._has_datamodule else self.of_module
        self.validates = "validation_step" in self.of_module and "val_dataloader" in with_loaders
        if "training_step" not in self.of_module:
            raise RecipeError(f"{self._name} has no training_step, so there is nothing to train")
        if (data is None or self._has_datamodule) and "train_dataloader" not in with_loaders:
            owner = type(given).__name__ if self._has_datamodule else self._name
            raise RecipeError(f"{owner} has no train_dataloader; add one, or give from_lightning a factory of the data")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": None}

    def built(self) -> Data:
        """Call it in the model's factory, or later."""
        if self._built is None:  # There, torch has the run's seed.
            build_training(self.train, torch.initial_seed())
        assert self._built
        return self._built

    def module(self) -> Any:
        module = self._module()
        if not hooks.base_of(module) or isinstance(module, type):
            raise RecipeError(f"from_lightning's factory must return a LightningModule, not a {type(module).__name__}")
        return module

    def train(self) -> Any:
        self._built = None
        self._built = built = self._build()
        once("lightning notices", lambda: self._give_notices(built))
        return built.train.dataset

    def validation(self) -> Any:
        if self._built is None:
            self.train()
        if not (sets := self.built().validation):
            raise DataError("val_dataloader returned no loader; to do without, use replace(recipe, eval_data=None)")
        return {each.name: each.dataset for each in sets} if len(sets) > 1 else sets[0].dataset

    def collate(self, samples: Any) -> Any:
        return self.built().train.collate(samples)

    def _given(self) -> Any:
        return copy.deepcopy(self._data) if _is_datamodule(self._data) else self._data and self._data()

    def _blank_module(self) -> Any:
        """A module whose parameters take no memory. Unlike the meta device, this leaves any data in it alone."""
        try:
            with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
                return self.module()
        except (RuntimeError, NotImplementedError):  # Its constructor needs their values.
            return self.module()

    def _build(self) -> Data:
        given = self._given()
        datamodule: Any = given if self._has_datamodule else None
        loads = not self._has_datamodule and (given is None or self.validates)
        module = self._blank_module() if loads or "prepare_data" in self.of_module else None
        for owner, overrides in ((datamodule, self.of_datamodule), (module, self.of_module)):
            if owner is not None:
                owner.trainer = DataTrainer(datamodule)
                if "prepare_data" in overrides:
                    self._prepare(owner)
        source: Any = module if loads else datamodule
        setup_seed = torch.initial_seed()
        if source is not None:
            with seeded(setup_seed, 0, 0, "setup"):
                source.setup(stage=hooks.fit_stage(source))
        train_loader = source.train_dataloader() if given is None or self._has_datamodule else given
        val_loaders = source.val_dataloader() if self.validates else None
        train, validation = _only(self._opened(train_loader)), self._opened(val_loaders)
        state = copy.deepcopy(datamodule.state_dict()) if self._has_datamodule else None
        return Data(datamodule, train, validation, train_loader, val_loaders, setup_seed if loads else None, state)

    def _opened(self, loaders: Any) -> list[Loaded]:
        opened = [_open(name, loader) for name, loader in _flattened(loaders)]
        if (self.of_module | self.of_datamodule).isdisjoint(hooks.TRANSFER):
            return opened
        return [replace(each, collate=functools.partial(OnHost, each.collate)) for each in opened]

    def _prepare(self, owner: Any) -> None:
        name = f"{type(owner).__module__}.{type(owner).__qualname__}"
        token = once("lightning job", lambda: uuid.uuid4().hex)

        def prepare() -> None:
            with _once_on_this_node(name, token) as is_first:
                if is_first:
                    with seeded(0, 0, 0, "prepare"):  # What follows draws the same numbers in every process.
                        owner.prepare_data()

        prepare() if owner.prepare_data_per_node else once(("prepare_data", name), prepare)

    def _give_notices(self, data: Data) -> None:
        called = {*hooks.OF_MODULE, *set(hooks.TRANSFER) - self.of_datamodule}
        loaders = {"train_dataloader"} if self._data is None or self._has_datamodule else set()
        if self.validates:
            called |= set(hooks.VALIDATION)
            loaders.add("val_dataloader")
        if data.length is not None:
            called.add("on_train_epoch_end")
        names = hooks.uncalled(self._name, self.of_module, called if self._has_datamodule else called | loaders)
        names += hooks.uncalled(type(data.datamodule).__name__, self.of_datamodule, {*hooks.OF_DATAMODULE, *loaders})
        if names:
            log.warning("these hooks will not be called: %s", ", ".join(names))
        if data.length is None:
            log.warning("the training data has no length, so the whole run is one epoch for the module")
        for label, loaders in (("training", data.train_loader), ("validation", data.val_loaders)):
            options = {option: None for _, loader in _flattened(loaders) for option in _unused_options(loader)}
            if options:
                settings = "micro_batch, global_batch and shuffle" if label == "training" else "micro_batch"
                log.warning(
                    f"of the {label} DataLoader, the dataset and collate_fn are used, but not {', '.join(options)}: "
                    f"each sample comes once in a pass over the data, in batches that follow {settings}"
                )


def _is_datamodule(value: Any) -> bool:
    return not isinstance(value, type) and hooks.base_of(value, "LightningDataModule") is not None


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if type(parameter) is not nn.Parameter or parameter.is_meta:
        return None
    return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)


@contextmanager
def _once_on_this_node(name: str, token: str) -> Iterator[bool]:
    """Whether no process here has got through the block with this token. The others wait for the one inside."""
    path = f"elastic-fsdp-{os.getuid()}-prepare-{xxhash.xxh3_64_hexdigest(name.encode())}.lock"
    with open(os.path.join(tempfile.gettempdir(), path), "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        is_first = token.encode() not in file.read()
        yield is_first
        if is_first:
            file.write(f"{token}\n".encode())


def _flattened(loaders: Any) -> list[tuple[str, Any]]:
    """Each loader with its name. A list or a dict that holds no DataLoader is a dataset."""
    if type(loaders).__name__ == "CombinedLoader":
        return _flattened(loaders.iterables)
    if loaders is None:
        return []
    if isinstance(loaders, Mapping) and all(isinstance(each, DataLoader) for each in loaders.values()):
        return [(str(key).replace("/", "_").replace(":", "_"), each) for key, each in loaders.items()]
    if isinstance(loaders, list | tuple) and all(isinstance(each, DataLoader) for each in loaders):
        return [(f"dataloader_idx_{number}", each) for number, each in enumerate(loaders)]
    return [("", loaders)]


def _open(name: str, loader: Any) -> Loaded:
    if not isinstance(loader, DataLoader):
        return Loaded(name, loader, default_collate)
    dataset = loader.dataset
    if (indices := _chosen(loader)) is not None:
        dataset = Subset(dataset, indices)
    return Loaded(name, dataset, _Unbatched(loader.collate_fn) if loader.batch_sampler is None else loader.collate_fn)


def _only(loaded: list[Loaded]) -> Loaded:
    if len(loaded) != 1 or loaded[0].name:
        raise DataError(
            f"train_dataloader must return one DataLoader, but returned a collection of {len(loaded)}. Join their "
            "datasets in a torch.utils.data.StackDataset, which gives a sample of each, or in a Mixture. For a "
            "training and a validation set, give LightningDataModule.from_datasets(train, validation)"
        )
    return loaded[0]


def _sampler(loader: DataLoader[Any]) -> Any:
    batches = loader.batch_sampler
    return batches.sampler if type(batches) is BatchSampler else loader.sampler if batches is None else batches


def _chosen(loader: DataLoader[Any]) -> list[int] | None:
    """The samples that the sampler picks, if it lists them. That is a common way to hold out a validation set."""
    sampler = _sampler(loader)
    indices = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    listed = isinstance(indices, Sequence) or hasattr(indices, "tolist")
    return list(map(int, indices)) if listed and sampler is not loader.batch_sampler else None


def _unused_options(loader: Any) -> Iterator[str]:
    if not isinstance(loader, DataLoader):
        return
    sampler = _sampler(loader)
    if loader.batch_size is not None:
        yield f"batch_size={loader.batch_size}"
    if isinstance(sampler, RandomSampler | DistributedSampler) and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
        yield "its shuffle"
    elif not (isinstance(sampler, SequentialSampler) or isinstance(loader.dataset, IterableDataset)):
        yield f"its {type(sampler).__name__}" if _chosen(loader) is None else "the order of its sampler's indices"
    if loader.drop_last:
        yield "drop_last"


@dataclass(frozen=True)
class _Unbatched:
    """The collate function of a loader with `batch_size=None`, whose samples are batches already."""

    convert: Collate

    def __call__(self, samples: list[Any]) -> Any:
        if len(samples) != 1:
            raise DataError(
                "the DataLoader has batch_size=None, so each sample is a batch; set micro_batch to 1, and "
                "global_batch to the number of those in a step"
            )
        return self.convert(samples[0])
