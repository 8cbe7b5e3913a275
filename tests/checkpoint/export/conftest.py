import pytest
import torch


@pytest.fixture(scope="package")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="package")
def peft(transformers):
    return pytest.importorskip("peft")


@pytest.fixture(scope="package")
def pretrained(transformers, tmp_path_factory):
    """Folders with tiny random models and a tokenizer. "mixed" is in bfloat16, but for its routers' biases."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2}
    gated = sizes | {"intermediate_size": 24, "num_key_value_heads": 2}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "first_k_dense_replace": 0}
    configs = {
        "tied": transformers.LlamaConfig(**gated, tie_word_embeddings=True),
        "untied": transformers.LlamaConfig(**gated, tie_word_embeddings=False, attention_bias=True),
        "gpt2": transformers.GPT2Config(**sizes),
        "mixtral": transformers.MixtralConfig(**gated, num_local_experts=3),
        "mixed": transformers.Glm4MoeConfig(**gated, **experts),
    }
    root = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    for name, config in configs.items():
        model = transformers.AutoModelForCausalLM.from_config(config)
        if name == "mixed":
            for layer in model.bfloat16().model.layers:
                layer.mlp.gate.e_score_correction_bias = torch.rand(2)
        model.save_pretrained(root / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="hi").save_pretrained(root / name)
    return root
