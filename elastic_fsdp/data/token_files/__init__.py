"""Files of token ids, which `dataset` and `samples` cut into samples.

`find` gathers the files of a path, `formats` reads their headers, and `survey` samples their ids. `documents` reads
Megatron's index through `table`. `megatron` and `description` define what a preparation stores.
"""
