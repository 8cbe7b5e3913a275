"""Token files written from the formats' definitions, and the samples that they must give, without the package."""

import itertools
import struct

import numpy as np
import torch

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def random_documents(count, *, longest=30, vocabulary=100, sequences=(1, 1), seed=0):
    """Documents, each a list of sequences of ids. Some sequences are empty."""
    rng = np.random.default_rng(seed)
    return [
        [rng.integers(vocabulary, size=rng.integers(longest + 1)).tolist() for _ in range(size)]
        for size in rng.integers(*sequences, size=count, endpoint=True)
    ]


def megatron_index(lengths, firsts, dtype, *, multimodal=False):
    lengths = np.asarray(lengths, "<i8")
    offsets = np.concatenate([[0], lengths.cumsum()])[:-1] * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(firsts))
    tables = lengths.astype("<i4").tobytes() + offsets.astype("<i8").tobytes() + np.array(firsts, "<i8").tobytes()
    return header + tables + bytes(len(lengths) * multimodal)


def write_megatron(prefix, documents, dtype="uint16", *, multimodal=False):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    lengths = [len(sequence) for document in documents for sequence in document]
    firsts = [0, *itertools.accumulate(map(len, documents))]
    np.array(flat(documents), dtype).tofile(f"{prefix}.bin")
    prefix.with_name(f"{prefix.name}.idx").write_bytes(megatron_index(lengths, firsts, dtype, multimodal=multimodal))


def flat(documents):
    return [token for document in documents for sequence in document for token in sequence]


def expected_samples(documents, seq_len):
    """Those of one file, as lists."""
    tokens = flat(documents)
    in_document = [place for document in documents for place in range(sum(map(len, document)))]
    return [
        {
            "input_ids": tokens[start : start + seq_len],
            "targets": tokens[start + 1 : start + seq_len + 1],
            "position_ids": [min(place, in_document[start + place]) for place in range(seq_len)],
        }
        for start in range(0, len(tokens) - seq_len, seq_len)
    ]


def as_lists(sample):
    assert all(value.dtype == torch.int64 for value in sample.values())
    return {name: value.tolist() for name, value in sample.items()}


def all_samples(dataset):
    return [as_lists(dataset[index]) for index in range(len(dataset))]
