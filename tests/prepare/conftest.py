import pytest

from tests.support.corpus import save_tokenizer


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    pytest.importorskip("transformers")
    return {kind: save_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in ("gpt", "llama", "t5")}


@pytest.fixture(scope="session")
def model(models):
    return models["gpt"]
