"""LightningModules that each use another part of Lightning. An epoch has 3 steps of 5 micro-batches."""

import collections
import copy
import gc
from contextlib import contextmanager

import lightning.pytorch as L
import numpy as np
import pytorch_lightning as old
import torch
import torch.nn.functional as F
import torchmetrics
from torch.distributed.fsdp import fully_shard
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from elastic_fsdp.training.job import current_job
from tests.support.engines import Net


def points(count, seed=1):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :1].sin() + x[:, 1:2])


class Points(L.LightningDataModule):
    def __init__(self, batch_size=2):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.train_set = points(30)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=self.batch_size)

    def val_dataloader(self):
        return DataLoader(points(13, seed=2), batch_size=2)


class Basic(L.LightningModule):
    """`optimize(parameters)` is what `configure_optimizers` returns."""

    def __init__(self, optimize=lambda parameters: AdamW(parameters, lr=0.01)):
        super().__init__()
        self.net = Net()
        self.optimize = optimize

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def configure_optimizers(self):
        return self.optimize(list(self.parameters()))


class Validating(Basic):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


def scheduled(form):
    return lambda parameters: form(SGD(parameters, lr=0.05, momentum=0.5))


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, gamma=0.5)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)


FORMS = {
    "a list": lambda o: [o],
    "two lists": lambda o: ([o], [halving(o), {"scheduler": lr_scheduler.ExponentialLR(o, 0.9), "interval": "step"}]),
    "a dict": lambda o: {"optimizer": o, "lr_scheduler": halving(o)},
    "dicts": lambda o: ({"optimizer": o, "lr_scheduler": {"scheduler": halving(o), "frequency": 2}},),
    "every other step": lambda o: ([o], [{"scheduler": halving(o), "interval": "step", "frequency": 2}]),
    "a function": lambda o: ([o], [{"scheduler": lr_scheduler.LambdaLR(o, lambda n: 1 / (1 + n)), "interval": "step"}]),
    "plateau": lambda o: {"optimizer": o, "lr_scheduler": plateau(o), "monitor": "val_loss"},
    "plateau of training": lambda o: {"optimizer": o, "lr_scheduler": plateau(o), "monitor": "train_loss"},
    "plateau by step": lambda o: (
        [o],
        [{"scheduler": plateau(o), "monitor": "val_loss", "interval": "step", "strict": False}],
    ),
    "none": lambda o: None,
}


class TwoSets(Points):
    def val_dataloader(self):
        doubled = lambda samples: [2 * torch.stack(column) for column in zip(*samples, strict=True)]  # noqa: E731
        return [super().val_dataloader(), DataLoader(points(5, seed=3), batch_size=2, collate_fn=doubled)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (1.5 if self.trainer.training else 1 + dataloader_idx), batch[1]


class Logging(Basic):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()
        self.pearson = torchmetrics.PearsonCorrCoef()  # Its states cannot be added up.
        scores = [torchmetrics.AUROC("binary"), torchmetrics.Precision("binary"), torchmetrics.Recall("binary")]
        self.scores = torchmetrics.MetricCollection(scores, prefix="val_")
        self.seen = torchmetrics.SumMetric()
        self.losses = []
        self.targets = []
        self.outputs = collections.defaultdict(list)

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        loss = F.mse_loss(output, batch[1])
        self.error(output, batch[1])
        self.pearson.update(output.detach()[:, 0], batch[1][:, 0])
        self.losses.append(loss.detach())
        self.targets.append({"y": batch[1].numpy()})
        self.log("error", self.error, on_epoch=True)
        self.log("pearson", self.pearson, on_step=False, on_epoch=True)
        self.log("loss", loss)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("indices", float(batch_idx), on_step=False, on_epoch=True, reduce_fx=torch.sum)
        self.log("weighted", loss, on_step=False, on_epoch=True, batch_size=1 + batch_idx)
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.log("ordered", (torch.stack(self.losses) * torch.arange(15)).mean())
        self.log("target", np.concatenate([each["y"] for each in self.targets]).astype(float).mean())
        self.losses.clear()
        self.targets = []

    def validation_step(self, batch, batch_idx, dataloader_idx):
        output = self(batch[0])
        self.log("val_loss", F.mse_loss(output, batch[1]))
        self.seen.update(len(output))
        self.outputs[dataloader_idx].append(output * batch_idx)
        if dataloader_idx == 0:
            self.scores.update(output.sigmoid(), (batch[1] > 0).int())
            self.log_dict(self.scores, add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        for loader, outputs in self.outputs.items():
            self.log(f"outputs{loader}", self.all_gather(torch.cat(outputs)).cumsum(0).mean())
        self.log("seen", self.seen.compute())
        self.log("sample", self(torch.ones(1, 5, device=self.device)))
        self.log("part", self.net.head(torch.ones(1, 7, device=self.device)))
        self.log("block", self.net.blocks[1](torch.ones(1, 7, device=self.device)).sum())
        self.seen.reset()
        self.outputs.clear()


@contextmanager
def leaving_no_module():
    yield
    gc.collect()
    assert not any(type(each) is Logging for each in gc.get_objects())


class Hooked(L.LightningModule):
    """Each hook changes the weights that training ends with."""

    def __init__(self):
        super().__init__()
        self.net = None
        self.scale = 1.0
        self.history = []

    def configure_model(self):
        self.net = Net()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def configure_optimizers(self):
        optimizer = SGD(self.net.parameters(), lr=0.1)
        scheduler = lr_scheduler.LinearLR(optimizer, total_iters=self.trainer.estimated_stepping_batches)
        return [optimizer], [scheduler]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step()
        scheduler.step()

    @torch.no_grad()
    def on_train_start(self):
        self.net.head.weight.mul_(2)

    def on_train_epoch_start(self):
        self.net.stem.requires_grad_(self.current_epoch > 0)
        self.scale *= 0.9

    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[0]["weight_decay"] = batch_idx / 100

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.net(batch[0]), batch[1]) * self.scale * (1 + batch_idx / 10 + self.global_step / 7)
        return {"loss": loss, "first": batch[1][0]}

    def on_before_optimizer_step(self, optimizer):
        self.net.head.bias.grad.mul_(3)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, *[(0.5, "norm"), (0.05, "value")][self.global_step % 2])

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] *= 1.1

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.scale += float(outputs["loss"] + outputs["first"]) / 100 * self.trainer.is_last_batch
        for average, parameter in zip(self.average.parameters(), self.net.parameters(), strict=True):
            average.lerp_(parameter, 0.1)

    def on_train_epoch_end(self):
        self.trainer.datamodule.epochs += 1
        self.scale += self.trainer.datamodule.epochs / 10

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = f"step {checkpoint['global_step']}"

    def on_load_checkpoint(self, checkpoint):
        self.history.append(checkpoint["note"])


class Counting(Points):
    epochs = 0

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Sharding(Validating):
    def configure_model(self):
        if torch.distributed.is_initialized():
            for part in (*self.net.blocks, self.net):
                fully_shard(part)


class Stopping(Basic):
    def training_step(self, batch, batch_idx):
        if self.current_epoch == 1 and batch_idx == 9:
            self.trainer.should_stop = True
        return self.loss(batch)


class OldPackage(old.LightningModule):
    """It has its own loaders, of a list that it splits with a sampler."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def setup(self, stage):
        self.samples = list(points(37))

    def train_dataloader(self):
        return DataLoader(self.samples, batch_size=2, sampler=range(7, 37))

    def val_dataloader(self):
        return DataLoader(self.samples, batch_size=2, sampler=range(7))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return AdamW(self.parameters(), lr=0.01)


class Manual(Basic):
    """`act(module, batch, batch_idx, first, second)` is its `training_step`."""

    def __init__(self, act):
        super().__init__()
        self.automatic_optimization = False
        self.act = act

    def configure_optimizers(self):
        first = SGD([*self.net.stem.parameters(), *self.net.head.parameters()], lr=0.1)
        return [first, AdamW(self.net.blocks.parameters(), lr=0.01)], [halving(first)]

    def training_step(self, batch, batch_idx):
        self.act(self, batch, batch_idx, *self.optimizers())


def both_at_once(module, batch, batch_idx, first, second):
    first.zero_grad()
    module.manual_backward(module.loss(batch))
    module.clip_gradients(first, 0.3)
    first.step()
    second.step()
    second.zero_grad()
    second.param_groups[0]["lr"] *= 0.9
    if module.trainer.is_last_batch:
        module.lr_schedulers().step()


def in_turns(module, batch, batch_idx, *optimizers):
    with module.toggled_optimizer(optimizer := optimizers[batch_idx % 2]):
        module.manual_backward(module.loss(batch) * (1 + batch_idx))
        optimizer.step()
        optimizer.zero_grad()


def like_a_gan(module, batch, batch_idx, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
        module.manual_backward(module.loss(batch))
        optimizer.step()


def accumulating(module, batch, batch_idx, first, second):
    module.manual_backward(module.loss(batch))
    if batch_idx % 2:
        first.step()
        first.zero_grad()


class Skipping(Basic):
    def training_step(self, batch):
        self.loss(batch)


class Counter(Basic):
    total = 0

    def validation_step(self, batch):
        self.total += len(batch[0])


class Lonely(Basic):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self(torch.ones(1, 5))


class Unusual(Validating):
    def on_after_backward(self):
        pass

    def test_step(self, batch):
        pass

    def configure_callbacks(self):
        return []

    def on_train_epoch_end(self):
        pass


class Normed(Basic):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(L.utilities.grad_norm(self.net, 2))


class Plotting(Validating):
    def on_train_start(self):
        self.logger.log_hyperparams(self.hparams)

    def on_validation_epoch_end(self):
        self.logger.experiment.add_histogram("bias", self.net.head.bias, self.current_epoch)
        self.log("timed", current_job()._host.control.activity[0] != "evaluate")


def from_datasets():
    return L.LightningDataModule.from_datasets(points(30), points(13, seed=2))
