"""Tiny models of transformers' families, made by shrinking each family's default configuration."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from elastic_fsdp.checkpoint.conversion import original_groups

VOCABULARY = 67
_SIZES = {
    "vocab_size vocab_size_per_layer_input decoder_vocab_size": VOCABULARY,
    "hidden_size d_model n_embd embed_dim dim hidden_dim projection_dim word_embed_proj_dim embedding_size": 32,
    "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp ffn_hidden_size": 40,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 24,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers depth": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim d_kv v_head_dim qk_nope_head_dim qk_rope_head_dim q_lora_rank kv_lora_rank": 8,
    "num_local_experts num_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k": 2,
    "first_k_dense_replace n_group topk_group": 1,
    "max_position_embeddings n_positions": 64,
    "image_size": 16,
    "patch_size": 4,
    "pad_token_id decoder_start_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SIZES = {name: size for names, size in _SIZES.items() for name in names.split()}


def _shrunk(config):
    changes = {name: size for name, size in SIZES.items() if type(vars(config).get(name)) is int}
    parts = {name: part for name, part in vars(config).items() if isinstance(part, transformers.PreTrainedConfig)}
    return changes | {name: _shrunk(part) | {"model_type": part.model_type} for name, part in parts.items()}


def tiny_config(family, **changes):
    sizes = _shrunk(transformers.AutoConfig.for_model(family))
    for name, value in changes.items():
        sizes[name] = sizes[name] | value if isinstance(sizes.get(name), dict) else value
    return transformers.AutoConfig.for_model(family, **sizes)


def tiny(family, auto="AutoModelForCausalLM", **changes):
    """On the current device, with the weights that transformers gives it."""
    return getattr(transformers, auto).from_config(tiny_config(family, **changes), dtype=torch.float32)


def scrambled(model, seed=0):
    """With no two weights alike, so that none can pass for another."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
    return model.eval()


def rewritten(folder, change):
    """Put what `change` makes of a folder's tensors in their place."""
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


def original(model, described):
    """The tensors that an export would write for this layout, and its notices."""
    state = model.state_dict()
    on_meta = {name: tensor.to("meta") for name, tensor in state.items()}
    groups, notices = original_groups(model.config.to_json_string(), described, on_meta)
    assert sorted(name for group in groups for name in group.names) == sorted(state)
    results = [group.convert({name: state[name] for name in group.names}) for group in groups]
    return {name: tensor for result in results for name, tensor in result.items()}, notices


def with_legacy_names(folder):
    def legacy(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    return rewritten(folder, lambda tensors: {legacy(name): tensor for name, tensor in tensors.items()})
