"""A tiny pretrained model, and a way to run the train command's recipe on gloo processes without Ray."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper

SENTENCES = [
    f"the {who} {does} the {what}"
    for who in ("cat", "dog", "owl")
    for does in ("sees", "eats", "likes")
    for what in ("fish", "ball", "big red moon")
]


def save_tiny_llama(folder):
    """A random Llama in bfloat16 with tied embeddings, and a tokenizer for SENTENCES."""
    import tokenizers
    import transformers

    words = ["<unk>", "</s>", *sorted({word for sentence in SENTENCES for word in sentence.split()})]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, unk_token="<unk>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=32,
        tie_word_embeddings=True,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return str(folder)


def save_tokens(folder, tokenizer, sentences=SENTENCES):
    """The sentences as a prepared folder of token files. `tokenizer` is a folder."""
    import transformers

    from elastic_fsdp.data.token_files.description import Description, identify, write_description
    from elastic_fsdp.storage import Storage
    from tests.support.token_files import write_megatron

    loaded = transformers.AutoTokenizer.from_pretrained(tokenizer)
    write_megatron(folder / "0", [[[*loaded(text).input_ids, loaded.eos_token_id]] for text in sentences])
    write_description(Storage(folder), Description(tokenizer=identify(loaded), dtype="uint16", finished=True))
    return str(folder)


def train_on_ranks(world, *runs):
    """For each `(recipe, config)`: the evaluations before and after, the losses, and the final weights."""
    return run_ranks(world, lambda: [_train(*run) for run in runs])[0]


def _train(recipe, config):
    engine = Stepper(recipe, config, "cpu", local_rank=dist.get_rank(), local_world=dist.get_world_size(), notify=print)
    try:
        engine.initialize()
        before = engine.evaluate() if engine.has_eval else None
        losses = [engine.train_step(list, lambda: None).metrics["loss"] for _ in range(config.steps)]
        after = engine.evaluate() if engine.has_eval else None
        weights = {
            key[1]: (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
            for key, value in engine.state().items()
            if key[0] == "model"
        }
    finally:
        engine.close()
    return {"before": before, "after": after, "losses": losses, "weights": weights}
