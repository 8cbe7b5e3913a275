"""Writing a checkpoint's weights for other tools.

`weights.export` chooses the files, and `output` puts them in their place. `folder` makes those of a Hugging Face
folder, of `tensors`, `merge`, `peft`, `tokenizer` and `older_config`. What they must know of a model is in each
checkpoint: see `description` and `original`. `at_finish` is a run's own export.
"""

from elastic_fsdp.checkpoint.export.weights import Exported, export

__all__ = ["Exported", "export"]
