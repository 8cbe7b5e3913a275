"""Matching the parameter names in a file to the model's, where wrappers or peft have changed them."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate, takewhile

_PEFT = re.compile(
    r"^base_model\.model\.|(?<=\.)(base_layer|token_adapter)\.|(?<=\.lora_magnitude_vector)(\.default)?\.weight"
    r"|(\.modules_to_save)?\.default(?=\.|$)"
)
_MAX_PREFIX_DEPTH = 4


def match(stored: Collection[str], wanted: Collection[str]) -> tuple[dict[str, str], str]:
    """The model's name for each stored one (itself, where there is none), and a notice if a prefix had to change.

    A prefix changes only where no name agrees as it is, and one change is clearly the best.
    """
    exact = set(wanted)
    bare = {without_peft(name): name for name in wanted}
    plain = {name: without_peft(name) for name in stored}

    def renamed(drop: str, add: str) -> dict[str, str]:
        moved = {name: add + plain[name].removeprefix(drop) for name in stored if plain[name].startswith(drop)}
        return {name: bare[new] for name, new in moved.items() if new in bare}

    found = renamed("", "") | {name: name for name in stored if name in exact}
    notice = ""
    if wanted and not found:
        changes = [(drop, "") for drop in _prefixes(plain.values())] + [("", add) for add in _prefixes(bare)]
        counts = {change: len(renamed(*change)) for change in changes}
        most = max(counts.values(), default=0)
        best = [change for change, count in counts.items() if count == most]
        if len(best) > 1:  # Such as a model and its moving average.
            best = [change for change in best if change[0] in ("model.", "module.")]
        if len(best) == 1 and 2 * most > min(len(stored), len(wanted)):
            drop, add = best[0]
            found = renamed(drop, add)
            notice = f"dropped the prefix {drop!r} from its names" if drop else f"put {add!r} before its names"
    taken = set(found.values())
    return {name: found.get(name, name) for name in stored if name in found or name not in taken}, notice


def without_peft(name: str) -> str:
    """A name as it is in the base model, or for a part of an adapter as it is in the adapter's file."""
    return _PEFT.sub("", name)


def is_adapter(name: str) -> bool:
    """Whether it is one of the tensors that peft adds to a model."""
    return ".lora_" in name or name.endswith(".trainable_tokens_delta.default")


def originals(renamed: Mapping[str, str], wanted: Collection[str]) -> dict[str, str]:
    """The stored name for each original that peft keeps beside a trained copy, if a base model fills the copy."""
    missing = set(wanted).difference(renamed.values())
    of_base = {stored: name for stored, name in renamed.items() if without_peft(stored) == stored}
    twins = {name.replace(".modules_to_save.default.", ".original_module."): old for old, name in of_base.items()}
    return {name: stored for name, stored in twins.items() if name in missing}


def _prefixes(names: Iterable[str]) -> list[str]:
    """Leading module names. A list's index ends them, since one layer must never pass for another."""
    prefixes: set[str] = set()
    for name in names:
        modules = takewhile(lambda part: not part.isdigit(), name.split(".")[:-1][:_MAX_PREFIX_DEPTH])
        prefixes.update(accumulate(f"{module}." for module in modules))
    return sorted(prefixes)
