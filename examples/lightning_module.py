r"""An ordinary LightningModule and its DataModule, which tell three spirals apart. It needs the extra `lightning`.

    python -m elastic_fsdp.train --recipe examples/lightning_module.py:spirals --run runs/spirals --epochs 20 \
        --workers 2 --checkpoint-every 50
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from elastic_fsdp import Recipe
from elastic_fsdp.recipes import from_lightning


class Spirals(L.LightningDataModule):
    def __init__(self, points):
        super().__init__()
        self.points = points

    def setup(self, stage):
        generator = torch.Generator().manual_seed(0)
        labels = torch.arange(self.points + 100) % 3
        radius = torch.rand(len(labels), generator=generator)
        angle = 2.1 * labels + 3 * radius + 0.15 * torch.randn(len(labels), generator=generator)
        places = 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
        self.train_set = TensorDataset(places[100:], labels[100:])
        self.val_set = TensorDataset(places[:100], labels[:100])

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=4)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=4)


class Classifier(L.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.stem = nn.Linear(2, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Tanh(), nn.Linear(width, width)) for _ in range(2))
        self.head = nn.Linear(width, 3)
        self.train_accuracy = MulticlassAccuracy(3, average="micro")
        self.val_accuracy = MulticlassAccuracy(3, average="micro")

    def forward(self, places):
        hidden = self.stem(places)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)

    def training_step(self, batch, batch_idx):
        places, labels = batch
        logits = self(places)
        self.train_accuracy.update(logits, labels)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        return F.cross_entropy(logits, labels)

    def validation_step(self, batch, batch_idx):
        places, labels = batch
        logits = self(places)
        self.val_accuracy.update(logits, labels)
        self.log_dict({"val_loss": F.cross_entropy(logits, labels), "val_accuracy": self.val_accuracy})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def spirals(width: int = 32, lr: float = 1e-2, points: int = 320) -> Recipe:
    """Classify the points of three spirals.

    Args:
        width: Width of the hidden layers.
        lr: AdamW's first learning rate.
        points: Size of the training set.
    """
    return from_lightning(lambda: Classifier(width, lr), lambda: Spirals(points))
