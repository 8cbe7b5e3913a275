"""Keeping packed documents apart in a model of transformers, which not every family can do."""

import copy
import re
from typing import Any
from unittest.mock import patch

import torch
import transformers

_VOCABULARY = 32
_FEED_FORWARD = re.compile(r".*intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|n_inner")


def forward(model: Any, input_ids: torch.Tensor, position_ids: torch.Tensor | None, **options: Any) -> Any:
    """Return the model's output. A position of 0 begins a document, and without positions each row is one."""
    packed = {} if position_ids is None else {"position_ids": position_ids}
    # transformers would wait for the GPU, to see whether any position starts again. The batch has told us.
    number = (lambda positions: (positions == 0).cumsum(-1)) if packed else lambda _: None
    with patch("transformers.masking_utils.find_packed_sequence_indices", number):
        return model(input_ids=input_ids, use_cache=False, **packed, **options)


def obstacle(config: Any) -> str | None:
    """Why the model cannot keep documents apart, if a stand-in's second document is not as it would be alone."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            if _second_is_as_alone(_stand_in(config)):
                return None
        finding = "does not keep documents apart by their position_ids"
    except Exception as error:
        finding = f"could not be tried on packed documents ({type(error).__name__}: {error!s:.100})"
    return f"this {config.model_type} model {finding}"


def _second_is_as_alone(model: Any) -> bool:
    tokens = torch.arange(3, 11)[None]
    with torch.no_grad():
        alone = forward(model, tokens[:, 3:], None).logits
    embedded: list[torch.Tensor] = []
    model.get_input_embeddings().requires_grad_()
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output))
    second = forward(model, tokens, torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])).logits[:, 3:]
    # However faint an influence is, its gradient is not zero.
    (gradient,) = torch.autograd.grad(second.square().sum(), embedded[0])
    influence = gradient.reshape(tokens.numel(), -1).abs().sum(1)
    if not influence[3:].gt(0).all():
        raise ArithmeticError("its output does not depend on its input")
    return not influence[:3].any() and bool((second - alone).norm() <= 1e-3 * alone.norm())


def _stand_in(config: Any) -> Any:
    """The model with all its layers, in the memory of one matrix: small where that is safe, and sharing its weights."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name, value in vars(text).copy().items():
        if name == "pad_token_id" and value is not None:
            text.pad_token_id = 0
        elif name.startswith("vocab_size") and isinstance(value, int):
            setattr(text, name, _VOCABULARY)
        elif _FEED_FORWARD.fullmatch(name) and isinstance(value, int):
            setattr(text, name, min(value, 16))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # The buffers, that is.
    torch.default_generator.manual_seed(0)
    matrices = [parameter.numel() for parameter in model.parameters()]
    noise = torch.randn(max(matrices) + 16 * len(matrices)).mul_(0.02)
    for number, (path, parameter) in enumerate(list(model.named_parameters(remove_duplicate=False))):
        owner, _, name = path.rpartition(".")
        value = noise[16 * (number % len(matrices)) :][: parameter.numel()].view(parameter.shape)
        value = value + 1 if parameter.ndim == 1 and "bias" not in name else value
        setattr(model.get_submodule(owner), name, torch.nn.Parameter(value, requires_grad=False))
    return model.eval()
