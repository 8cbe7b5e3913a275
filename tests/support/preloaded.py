"""What the server that forks the ranks has imported, so that no rank spends seconds on it."""

import gc
import importlib

for name in ("elastic_fsdp.training.engine", "transformers.modeling_utils", "peft", "pytest", "hypothesis"):
    importlib.import_module(name)
gc.freeze()  # A full collection would walk, and so copy, all of it in every rank.
