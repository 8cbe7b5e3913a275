"""A real `lightning.Trainer`, on the batches of a run with `shuffle=False` whose steps divide its epochs."""

import importlib
import tempfile
import warnings
from dataclasses import dataclass

import torch


@dataclass
class Fitted:
    module: torch.nn.Module
    metrics: dict  # The last `callback_metrics`.

    @property
    def weights(self):
        return self.module.state_dict()


def fit_with_lightning(module, data, config, package="lightning.pytorch", **options):
    """`module` and `data` are factories. The loaders' batch size must be `micro_batch`, or for manual optimization
    `global_batch`.

    For the example: `fit_with_lightning(lambda: Classifier(32, 1e-2), lambda: Spirals(320), config).weights`.
    """
    assert not config.shuffle
    data = data and data()
    torch.manual_seed(config.seed)
    module = module()
    settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    settings |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    settings |= {"max_steps": config.steps, "gradient_clip_val": config.max_grad_norm}
    if module.automatic_optimization:
        settings["accumulate_grad_batches"] = config.micro_batches
    if config.eval_every:
        settings |= {"check_val_every_n_epoch": None, "val_check_interval": config.eval_every * config.micro_batches}
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        trainer = importlib.import_module(package).Trainer(default_root_dir=directory, **settings | options)
        trainer.fit(module, data)
    return Fitted(module, {name: float(value) for name, value in trainer.callback_metrics.items()})
