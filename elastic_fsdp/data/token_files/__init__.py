"""Files of token ids: `dataset` cuts them into samples, and `megatron` and `description` define what is stored."""
