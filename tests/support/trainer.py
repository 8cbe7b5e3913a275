"""Folders that transformers' Trainer has written."""

from types import SimpleNamespace

import torch
import transformers

from tests.support.families import VOCABULARY


def rows():
    ids = torch.randint(3, VOCABULARY, (20, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in ids]


def moments_of(model, optimizer):
    return {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters() if p in optimizer.state}


def save_with_trainer(model, directory):
    """Two steps' checkpoint folder, and the weights and first moments that it was saved from."""
    quiet = {"report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(directory, max_steps=2, save_steps=2, use_cpu=True, **quiet)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows())
    trainer.train()
    moments = moments_of(model, trainer.optimizer)
    return SimpleNamespace(folder=directory / "checkpoint-2", weights=model.state_dict(), moments=moments)
