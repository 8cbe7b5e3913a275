"""Trains a `LightningModule`. Lightning is optional, so nothing here imports it before the user's code has.

`data` opens the loaders, `fit` is a training function that calls the hooks in Lightning's order, and `trainer` stands
in for what the hooks call in turn. The oracle is a `Trainer` on one device that accumulates gradients.
"""
