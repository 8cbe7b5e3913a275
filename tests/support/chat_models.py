"""A tiny model with a chat template, and chat data in files."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tests.support.chat_templates import assistant, tokenizer_for, user

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def save_chat_model(folder, template=TEMPLATE, positions=2048):
    import transformers

    tokenizer = tokenizer_for(template)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=positions, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def chat(question, answer):
    return {"messages": [user(question), assistant(answer)]}


def write_rows(path, rows, **options):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        names = dict.fromkeys(name for row in rows for name in row)
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path, **options)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
