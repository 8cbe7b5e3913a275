"""Puts a recipe's model into training mode, but for the parts that the recipe itself has put into evaluation mode."""

import logging
import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

from torch import nn

from elastic_fsdp.text import listing

_LOADERS = ("transformers", "peft", "diffusers")  # Their `from_pretrained` ends with `eval()`.
_log = logging.getLogger("elastic_fsdp")


def built_for_training(factory: Callable[[], nn.Module]) -> nn.Module:
    """Call `factory`. A pretrained model that is frozen whole, such as a teacher, stays as it was loaded."""
    on_purpose: set[nn.Module] = set()
    switch = nn.Module.train

    def train(module: Any, mode: bool = True) -> Any:
        if mode:
            on_purpose.discard(module)
        elif not _called_by_loader():
            on_purpose.add(module)
        return switch(module, mode)

    with patch.object(nn.Module, "train", train):
        model = factory()
    if model in on_purpose:
        return model.train()

    wrapped = model.training  # The root may hide a model that is not.
    resting = {module for module in model.modules() if not module.training}
    chosen = {inner for module in on_purpose & resting for inner in module.modules()} & resting
    for part in _trained_pretrained(model) if wrapped else [model]:
        if (resting - chosen).intersection(part.modules()):
            part.train()
    for module in chosen:
        module.training = False

    if chosen and not wrapped:
        _log.warning("%s stays in evaluation mode, as Recipe.model has set it", _outermost(model, chosen))
    elif wrapped and (woken := {module for module in resting if module.training}):
        _log.warning(
            "from_pretrained has left %s in evaluation mode, without dropout; it is now in training mode. To keep "
            "it as it was, call its eval() in Recipe.model",
            _outermost(model, woken),
        )
    return model


def _called_by_loader() -> bool:
    frames = (frame for frame, _ in walk_stack(sys._getframe(2)) if frame.f_code.co_name not in ("train", "eval"))
    return next(frames).f_globals.get("__name__", "").partition(".")[0] in _LOADERS


def _trained_pretrained(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost models of those libraries that have something to train."""
    if not any(kind.__module__.partition(".")[0] in _LOADERS for kind in type(module).__mro__):
        for child in module.children():
            yield from _trained_pretrained(child)
    elif any(parameter.requires_grad for parameter in module.parameters()):
        yield module


def _outermost(model: nn.Module, modules: set[nn.Module]) -> str:
    found: list[str] = []
    for path, module in model.named_modules():
        if module in modules and not (found and path.startswith(f"{found[-1]}.")):
            found.append(path)
    return listing(found, 3)
