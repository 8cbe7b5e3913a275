"""`python -m elastic_fsdp.prepare`: text, JSON Lines or Parquet in, token files out.

The driver starts at `job`. It cuts the input into `pieces`, keeps its plan in the output `folder`, and hands the
pieces out `on_ray`. A `worker` reads a piece's `documents` and gives them to the `tokenizer`, all without torch.
"""
