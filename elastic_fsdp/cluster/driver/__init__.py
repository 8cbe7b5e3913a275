"""The process that calls `fit`. Start at `supervisor`, which carries out what `cluster.policy` decides."""
