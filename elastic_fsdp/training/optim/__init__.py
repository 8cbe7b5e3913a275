"""Optimizers, schedulers and the reduction of gradients."""
