"""Writing a checkpoint's weights for other tools: `weights` writes the files, with `peft` and `tokenizer`."""
