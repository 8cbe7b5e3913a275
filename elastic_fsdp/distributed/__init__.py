"""Ranks, collectives, sharded tensors and seeds: what training and checkpoints share."""
