"""Optimizers and schedulers (`container`), trial steps before training (`probe`), and the reduction of gradients."""
