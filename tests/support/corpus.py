"""Made-up text, small tokenizers of the usual kinds, and token files read back without the package."""

import json
import random
import struct
from pathlib import Path

import numpy as np

_SYLLABLES = ["ka", "lo", "mi", "ren", "tu", "sha", "é", "vo", "ni", "gra", "th", "ou", "x", "7", "42", "日本", "'s"]
_GAPS = [" "] * 20 + [", ", ". ", ".\n", "!\n\n", "  ", "\n    ", "\t", " 🙂 "]


def texts(count, seed=0, words=60):
    generator = random.Random(seed)

    def word():
        return "".join(generator.choices(_SYLLABLES, k=generator.randint(1, 4))) + generator.choice(_GAPS)

    return ["".join(word() for _ in range(generator.randint(1, words))) for _ in range(count)]


def write_jsonl(path, rows):
    """A row that is no dict is the value of the column "text"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records = (row if isinstance(row, dict) else {"text": row} for row in rows)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def save_tokenizer(folder, kind="gpt", size=400, dropout=None, **options):
    """As GPT-2's, Llama 2's, which begins a text with <s>, or T5's, which ends it with </s>. Each has truncation."""
    import transformers
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

    settings = {"vocab_size": size, "special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    backend = Tokenizer(models.Unigram() if kind == "t5" else models.BPE(unk_token="<unk>", dropout=dropout))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    if kind == "gpt":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        settings["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    trainer = (
        trainers.UnigramTrainer(unk_token="<unk>", **settings) if kind == "t5" else trainers.BpeTrainer(**settings)
    )
    backend.train_from_iterator(texts(200, seed=99), trainer)
    if kind == "llama":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if template := {"llama": "<s> $A", "t5": "$A </s>"}.get(kind):
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.enable_truncation(8)
    backend.enable_padding(length=16)
    options = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"} | options
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return str(folder)


def own_ids(model, documents):
    """What transformers gives for each document, with one end-of-text token."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    end = tokenizer.eos_token_id
    return [ids if ids[-1] == end else [*ids, end] for ids in tokenizer(list(documents), verbose=False)["input_ids"]]


def stored_documents(folder):
    """The ids of each document, by Megatron's layout, from the files in the order of their names."""
    documents = []
    for path in sorted(Path(folder).glob("*.idx")):
        index, data = path.read_bytes(), path.with_suffix(".bin").read_bytes()
        magic, version, code, sequences, edges = struct.unpack_from("<9sQBQQ", index)
        assert (magic, version, edges) == (b"MMIDIDX\0\0", 1, sequences + 1)
        dtype = np.dtype({1: "u1", 8: "<u2", 4: "<i4"}[code])
        lengths = np.frombuffer(index, "<i4", sequences, 34)
        offsets = np.frombuffer(index, "<i8", sequences, 34 + 4 * sequences)
        assert lengths.sum() * dtype.itemsize == len(data)
        documents += [np.frombuffer(data, dtype, n, at).tolist() for n, at in zip(lengths, offsets, strict=True)]
    return documents
