"""Loads a tokenizer or a configuration through transformers, which only a caller of these functions needs."""

from typing import Any

from elastic_fsdp.errors import ConfigError, ElasticError


def load(loader: str, name: str, what: str, error_type: type[ElasticError]) -> Any:
    """`loader` names a class of transformers, and `name` a folder or a model on the Hub. None of its code is run."""
    try:
        import transformers
    except ImportError:
        raise ConfigError(f"the {what} needs transformers; install it with pip install 'elastic-fsdp[hf]'") from None
    try:
        return getattr(transformers, loader).from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise error_type(
            f"the {what} of {name} cannot be loaded; check the name, the network, and HF_TOKEN for a "
            f"private model. transformers says: {reason}"
        ) from None


def find_tokenizer(name: str, error_type: type[ElasticError]) -> Any | None:
    """None for a model that was saved without one."""
    tokenizer = load("AutoTokenizer", name, "tokenizer", error_type)
    # Without its files, transformers builds a tokenizer that knows only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def randomness(tokenizer: Any) -> str | None:
    """Why it gives other ids each time, and the fix. No seed reaches the generator of BPE's dropout."""
    dropout = getattr(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None), "dropout", None)
    return f"has a dropout of {dropout:g}, so its ids are random; set it to null in tokenizer.json" if dropout else None
