"""Puts a recipe's model into training mode, but for the parts that the recipe itself has put into evaluation mode."""

import logging
import sys
from collections.abc import Callable, Collection, Iterator
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

from torch import nn

from elastic_fsdp.data import terms
from elastic_fsdp.text import listing

_LOADERS = ("transformers", "peft", "diffusers")  # Their `from_pretrained` ends with `eval()`.
_log = logging.getLogger("elastic_fsdp")


def built_for_training(factory: Callable[[], nn.Module]) -> nn.Module:
    """Call `factory`. A pretrained model that is frozen whole, such as a teacher, stays as it was loaded."""
    on_purpose: set[nn.Module] = set()
    switch, edition = nn.Module.train, terms.LATEST_EDITION

    def train(module: Any, mode: bool = True) -> Any:
        nonlocal edition
        edition = min(edition, terms.edition())  # It is known only inside the factory.
        if mode:
            on_purpose.discard(module)
        elif not _called_by_loader():
            on_purpose.add(module)
        return switch(module, mode)

    with patch.object(nn.Module, "train", train):
        model = factory()
    if model in on_purpose or (edition == terms.FIRST_EDITION and not model.training):
        return model.train()

    wrapped = model.training  # The root may hide a model that is not.
    resting = {module for module in model.modules() if not module.training}
    chosen = {inner for module in on_purpose & resting for inner in module.modules()} & resting
    parts = _trained_pretrained(model) if wrapped else [model]
    parts = [part for part in parts if (resting - chosen).intersection(part.modules())]
    if parts and edition == terms.FIRST_EDITION:
        _log.warning(
            "from_pretrained has left %s in evaluation mode, without dropout, and a run that release 420819b began "
            "goes on so. To change that, call its train() in Recipe.model",
            _outermost(model, (resting - chosen) & {module for part in parts for module in part.modules()}),
        )
        return model
    for part in parts:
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


def pretrained_parts(model: nn.Module, trained: Collection[int]) -> list[nn.Module]:
    """The modules of those libraries that hold one of the parameters with these ids."""
    parts = filter(_is_of_loader, model.modules())
    return [part for part in parts if any(id(parameter) in trained for parameter in part.parameters())]


def _is_of_loader(module: nn.Module) -> bool:
    return any(kind.__module__.partition(".")[0] in _LOADERS for kind in type(module).__mro__)


def _called_by_loader() -> bool:
    frames = (frame for frame, _ in walk_stack(sys._getframe(2)) if frame.f_code.co_name not in ("train", "eval"))
    return next(frames).f_globals.get("__name__", "").partition(".")[0] in _LOADERS


def _trained_pretrained(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost models of those libraries that have something to train."""
    if not _is_of_loader(module):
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
