"""Ranks and groups, collectives, sharded tensors, parameter names, seeds and a node's memory."""
