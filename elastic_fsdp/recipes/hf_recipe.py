"""The recipe that --model selects. Like the default one, it imports its libraries only when called."""

from importlib.util import find_spec

from pydantic import NonNegativeInt, PositiveInt, validate_call

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.recipes.arg_types import Location, Rate, Sources, Stages, Weights


@validate_call
def huggingface(
    *,
    model: Location,
    from_scratch: bool = False,
    tokenizer: Location | None = None,
    data: Sources,
    weights: Weights | None = None,
    stages: Stages | None = None,
    eval_data: Sources | None = None,
    column: str | None = None,
    pack: bool = False,
    isolate_documents: bool = True,
    token_dtype: str | None = None,
    holdout: NonNegativeInt = 64,
    seq_len: PositiveInt | None = None,
    flex_attention: bool = False,
    lr: Rate | None = None,
    weight_decay: Rate | None = None,
    warmup_steps: NonNegativeInt | None = None,
    decay_from: NonNegativeInt | None = None,
    decay_steps: PositiveInt | None = None,
) -> Recipe:
    """Fine-tune a causal language model from Hugging Face, or train one of its kind from scratch.

    Args:
        model: A name on the Hub, or a folder that save_pretrained wrote. From scratch, also a config.json.
        from_scratch: Take only the model's configuration, and start from random weights.
        tokenizer: A name on the Hub, or a folder. By default the model's own, or else that of the token files.
        data: Token files, text, JSON Lines or Parquet: a file, a folder or a glob, local or S3. NAME=PATH for each
            source of a mixture.
        weights: Each source's share of the samples.
        stages: Later weights, by the sample from which they apply, such as {"1M": {"web": 1, "code": 3}}.
        eval_data: Data to evaluate on, in place of a holdout. NAME=PATH for each of several sets.
        column: The column with text or token ids. By default text, input_ids, or the only one.
        pack: Join rows and cut them into full sequences, instead of truncating each. Text files always are.
        isolate_documents: Keep the documents in one sequence from attending to each other.
        token_dtype: The type of the ids in .bin files that have no index, such as uint16.
        holdout: Samples at the end of each source that are kept for evaluation; at most a twentieth of it.
        seq_len: Tokens in a sequence. By default 512, or the model's limit if that is lower.
        flex_attention: Use torch's flex attention, which needs no dense mask for isolated documents. Only on GPUs.
        lr: AdamW's peak learning rate. By default 2e-5, or 3e-4 from scratch.
        weight_decay: AdamW's weight decay, for matrices only. By default 0, or 0.1 from scratch.
        warmup_steps: Steps over which the learning rate rises. By default 10, or 100 from scratch.
        decay_from: Keep it at its peak until this step, and then let it fall in a line to 0 at decay_steps.
        decay_steps: The step at which the decay ends: without decay_from, a cosine to a tenth. By default none.
    """
    if find_spec("transformers") is None:
        raise RecipeError("--model needs transformers; install it with pip install 'elastic-fsdp[hf]'")

    from elastic_fsdp.recipes import hf_model, hf_tokenizer, language
    from elastic_fsdp.recipes.corpus import Corpus, Splits

    usual_lr, usual_decay, usual_warmup = (3e-4, 0.1, 100) if from_scratch else (2e-5, 0.0, 10)
    schedule = language.Schedule.of(usual_warmup if warmup_steps is None else warmup_steps, decay_from, decay_steps)
    blueprint = hf_model.open_model(model, from_scratch=from_scratch, flex_attention=flex_attention)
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
    config = blueprint.config
    size = config.get_text_config().vocab_size
    encoder = hf_tokenizer.choose(tokenizer, config.name_or_path, size, corpus.tokenizer, trained=not from_scratch)
    if from_scratch:
        config.name_or_path = encoder.name  # An export takes its tokenizer from there.
    return blueprint.recipe(
        Splits(corpus, encoder, blueprint.seq_len(seq_len)),
        schedule,
        isolate=isolate_documents,
        lr=usual_lr if lr is None else lr,
        weight_decay=usual_decay if weight_decay is None else weight_decay,
    )
