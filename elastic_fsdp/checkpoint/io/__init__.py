"""Staging, writing and reading a checkpoint's shards."""
