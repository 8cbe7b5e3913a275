"""FSDP training on Ray that follows a changing cluster and ends with the weights of an undisturbed run."""

from typing import TYPE_CHECKING

from elastic_fsdp.lazy import lazy_imports

if TYPE_CHECKING:
    from elastic_fsdp.check import CheckReport
    from elastic_fsdp.checkpoint import load_full
    from elastic_fsdp.config import Config
    from elastic_fsdp.data import ParquetDataset
    from elastic_fsdp.length import config_for
    from elastic_fsdp.recipe import Recipe
    from elastic_fsdp.trainer import ElasticTrainer, Result
    from elastic_fsdp.training.job import Job
    from elastic_fsdp.training.step import Step

__all__ = [
    "CheckReport",
    "Config",
    "ElasticTrainer",
    "Job",
    "ParquetDataset",
    "Recipe",
    "Result",
    "Step",
    "config_for",
    "load_full",
]

# Imported on first use: torch and Ray take seconds to load, and slots and the storage tools need neither.
_HOMES = {
    "CheckReport": "check",
    "Config": "config",
    "ElasticTrainer": "trainer",
    "Job": "training.job",
    "ParquetDataset": "data",
    "Recipe": "recipe",
    "Result": "trainer",
    "Step": "training.step",
    "config_for": "length",
    "load_full": "checkpoint",
}
__getattr__, __dir__ = lazy_imports(__name__, _HOMES)
