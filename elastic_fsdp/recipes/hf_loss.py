"""The loss of a model of transformers: cross-entropy, and the balancing loss of a mixture of experts."""

import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from torch import Tensor

from elastic_fsdp.errors import ConfigError
from elastic_fsdp.recipes import hf_documents
from elastic_fsdp.recipes.language import Batch, real_tokens, token_loss

_BALANCE = "load_balancing_loss_func"  # Each family's module has its own.
_log = logging.getLogger("elastic_fsdp")


def balancing_coefficient(model: Any, asked: float | None) -> float:
    """The weight of the balancing loss: as `asked`, or else as transformers would have it. It names what differs."""
    kind, config = model.config.model_type, model.config.get_text_config()
    if getattr(config, "z_loss_coefficient", 0):
        _log.warning("the loss leaves out the z-loss that transformers adds for this %s's z_loss_coefficient", kind)
    own = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))
    if own is None or not hasattr(_family(model), _BALANCE) or not getattr(config, "is_moe", True):
        if asked:
            raise ConfigError(f"transformers has no balancing loss for a {kind}; leave out --router-aux-loss-coef")
        return 0.0
    if asked is not None:
        return asked
    if getattr(config, "output_router_logits", False):
        return float(own)
    if own:
        _log.warning(
            "this mixture of experts gets no balancing loss, since its config has output_router_logits off; "
            "--router-aux-loss-coef %g adds it, and 0 accepts that",
            own,
        )
    return 0.0


def loss(model: Any, batch: Batch) -> tuple[Any, ...]:
    """A micro-batch's balancing loss counts once for each of its targets. Evaluation shows it, but does not add it."""
    inputs, positions = batch["input_ids"], batch.get("position_ids")
    coefficient = getattr(model, "balancing_coefficient", 0.0)
    if not coefficient:
        return token_loss(hf_documents.forward(model, inputs, positions).logits, batch["targets"])
    real = real_tokens(batch)
    family = _family(model)
    # transformers would take the padding from an attention_mask, with which it no longer keeps documents apart.
    with patch.object(family, _BALANCE, _masked(getattr(family, _BALANCE), real | ~real.any())):
        output = hf_documents.forward(model, inputs, positions, output_router_logits=True)
    total, tokens = token_loss(output.logits, batch["targets"])
    balance = output.aux_loss * tokens
    return total + coefficient * balance if model.training else total, tokens, {"aux_loss": balance}


loss.calls_model_once = True  # type: ignore[attr-defined]


def _family(model: Any) -> Any:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    defines_forward = next(kind for kind in type(base).__mro__ if "forward" in vars(kind))
    return sys.modules[defines_forward.__module__]


def _masked(balance: Callable[..., Tensor], mask: Tensor) -> Callable[..., Tensor]:
    def run(*args: Any, **kwargs: Any) -> Tensor:
        given = inspect.signature(balance).bind(*args, **kwargs).arguments
        return balance(**given | {"attention_mask": mask.long()})

    return run
