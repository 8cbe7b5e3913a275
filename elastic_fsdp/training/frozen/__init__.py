"""Frozen weights, which snapshots and checkpoints share: choosing them, and noticing when they change after all."""
