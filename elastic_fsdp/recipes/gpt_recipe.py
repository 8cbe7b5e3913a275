"""The default recipe. Torch is imported only when it is called, so that a mistyped flag is told at once."""

import functools
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, validate_call

from elastic_fsdp.errors import ConfigError, DataError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.recipes.arg_types import Rate, Sources, Stages, Weights


@validate_call
def gpt(
    *,
    data: Sources | None = None,
    weights: Weights | None = None,
    stages: Stages | None = None,
    eval_data: Sources | None = None,
    column: str | None = None,
    pack: bool = False,
    isolate_documents: bool = True,
    token_dtype: str | None = None,
    holdout: NonNegativeInt = 64,
    seq_len: PositiveInt = 64,
    layers: PositiveInt = 2,
    width: PositiveInt = 128,
    heads: PositiveInt = 4,
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    lr: Rate = 2e-3,
    weight_decay: Rate = 0.1,
    warmup_steps: NonNegativeInt = 10,
    decay_from: NonNegativeInt | None = None,
    decay_steps: PositiveInt | None = None,
) -> Recipe:
    """Train a GPT on bytes, from scratch.

    Args:
        data: Token files, text, JSON Lines or Parquet: a file, a folder or a glob, local or S3. NAME=PATH for each
            source of a mixture. By default the language reference that ships inside Python.
        weights: Each source's share of the samples.
        stages: Later weights, by the sample from which they apply, such as {"1M": {"web": 1, "code": 3}}.
        eval_data: Data to evaluate on, in place of a holdout. NAME=PATH for each of several sets.
        column: The column with text or token ids. By default text, input_ids, or the only one.
        pack: Join rows and cut them into full sequences, instead of truncating each. Text files always are.
        isolate_documents: Keep the documents in one sequence from attending to each other.
        token_dtype: The type of the ids in .bin files that have no index, such as uint16.
        holdout: Samples at the end of each source that are kept for evaluation; at most a twentieth of it.
        seq_len: Bytes in a sequence.
        layers: Transformer blocks.
        width: Size of the hidden state.
        heads: Attention heads, which must divide the width.
        dropout: Dropout probability.
        lr: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay, for matrices only.
        warmup_steps: Steps over which the learning rate rises.
        decay_from: Keep it at its peak until this step, and then let it fall in a line to 0 at decay_steps.
        decay_steps: The step at which the decay ends: without decay_from, a cosine to a tenth. By default none.
    """
    if width % heads:
        raise ConfigError(f"--width {width} is not a multiple of --heads {heads}; change one of them")
    if data is None and eval_data is None and (column or pack):
        raise ConfigError("--column and --pack have no effect without --data; set it, or leave them out")

    from elastic_fsdp.recipes import gpt_model, language
    from elastic_fsdp.recipes.corpus import Corpus, Splits

    schedule = language.Schedule.of(warmup_steps, decay_from, decay_steps)
    corpus = Corpus(
        data=data,
        weights=weights,
        stages=stages,
        eval_data=eval_data,
        column=column,
        pack=pack,
        token_dtype=token_dtype,
        holdout=holdout,
    )
    if corpus.tokenizer:
        raise DataError(
            f"the token files were made by the tokenizer {corpus.tokenizer}, but the default GPT reads bytes; "
            "train on them with --recipe llama, or with --model"
        )
    splits = Splits(corpus, gpt_model.Bytes(), seq_len, gpt_model.python_reference(seq_len) if data is None else None)
    return language.language_recipe(
        model=functools.partial(gpt_model.build, layers, width, heads, seq_len, dropout),
        loss=gpt_model.loss,
        flops=functools.partial(language.decoder_flops, attention_width=layers * width),
        data=splits.data,
        eval_data=splits.eval_data,
        isolate=splits.isolates(isolate_documents),
        lr=lr,
        weight_decay=weight_decay,
        schedule=schedule,
    )
