"""What a preparation stores: Megatron's index, and the identity of its tokenizer."""

import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from elastic_fsdp.data.token_files.description import Description, TokenizerIdentity, identify
from elastic_fsdp.data.token_files.megatron import index_bytes, smallest_dtype
from elastic_fsdp.errors import DataError
from tests.support.token_files import megatron_index

WORDS = ["<end>", "a", "b", "c", "1", "2", "ab", "bc", "12"]
MERGES = [("a", "b"), ("b", "c"), ("1", "2")]


def tokenizer(words=WORDS, merges=MERGES, **parts):
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    for name, part in parts.items():
        setattr(backend, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


@pytest.mark.parametrize(("size", "name"), [(256, "uint8"), (257, "uint16"), (65536, "uint16"), (65537, "int32")])
def test_the_smallest_dtype_and_its_index(size, name):
    assert smallest_dtype(size) == name
    assert index_bytes([3, 0, 2**31 - 1, 5], name) == megatron_index([3, 0, 2**31 - 1, 5], range(5), name)
    with pytest.raises(DataError, match="2,147,483,648 tokens"):
        index_bytes([2**31], name)


def test_the_digest_is_the_same_for_a_copy_with_other_settings(tmp_path):
    original = tokenizer()
    identity = identify(original)
    assert (identity.digest, identity.size, identity.end) == ("f4f99a72d22fa7e0", 9, 0)  # Stored folders hold digests.
    original.pad_token, original.chat_template = "<end>", "{{ messages }}"
    original("abc", truncation=True, padding="max_length", max_length=1)
    original.save_pretrained(tmp_path)
    same = [original, AutoTokenizer.from_pretrained(tmp_path), tokenizer(normalizer=normalizers.Sequence([]))]
    assert {identify(each).digest for each in same} == {identity.digest}


def test_the_digest_changes_with_whatever_changes_the_ids():
    extended = tokenizer()
    extended.add_tokens(["<tool>"])
    others = [
        tokenizer(),
        extended,
        tokenizer(words=[*WORDS[:-3], "bc", "ab", "12"]),
        tokenizer(merges=MERGES[::-1]),
        tokenizer(normalizer=normalizers.Replace("zebra", "a")),
        tokenizer(pre_tokenizer=pre_tokenizers.Digits(individual_digits=True)),
    ]
    assert len({identify(each).digest for each in others}) == len(others)


def test_the_name_holds_no_credentials():
    private = tokenizer()
    private.name_or_path = "https://user:hunter2secret@example.com/tokenizer"
    assert "hunter2secret" not in str(identify(private))


def test_a_description_is_read_back_or_refused():
    description = Description(tokenizer=TokenizerIdentity("t", "ab", 9, None), dtype="uint8", finished=False)
    stored = description.to_bytes()
    assert Description.parse(stored, "there") == description
    assert Description.parse(b'["of another program"]', "there") is None
    with pytest.raises(DataError, match=r"there has version 3 .*upgrade"):
        Description.parse(json.dumps({**json.loads(stored), "version": 3}).encode(), "there")
    for damaged in (stored[:-9], stored.replace(b"digest", b"hash"), b"[" * 100_000):
        with pytest.raises(DataError, match="there is damaged"):
            Description.parse(damaged, "there")


def test_the_formats_load_without_torch():
    program = "import sys; from elastic_fsdp.data.token_files import description, megatron; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", program], text=True).split()
