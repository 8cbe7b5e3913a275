"""A mixture of token files and Parquet on real ranks."""

import pytest
import torch

from elastic_fsdp import ParquetDataset
from elastic_fsdp.data import Mixture, TokenDataset
from tests.support import engines
from tests.support.corpora import ids_of, write_parquet, write_tokens
from tests.support.engines import Leg, assert_identical, assert_matches_plain, plain, run_legs

SIZES = {"web": range(30), "rows": range(100, 160)}


def recipe_of(folder, **weights):
    def data():
        sources = {"web": TokenDataset(folder / "web", 8), "rows": ParquetDataset(folder / "rows", memory=20_000)}
        return Mixture(sources, weights)

    def collate(samples):
        ids = torch.tensor(ids_of(samples))
        return {"id": ids, "x": (ids[:, None] * torch.arange(5.0)).sin(), "y": ids[:, None].float().cos()}

    def loss(model, batch):
        counts = {str(number): (batch["id"] == number).sum() for ids in SIZES.values() for number in ids}
        return engines.mse(model, batch) * len(batch["id"]), len(batch["id"]), counts

    return engines.recipe(data=data, collate=collate, loss=loss)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    write_tokens(folder / "web", "a", SIZES["web"], seq_len=8)
    write_parquet(folder / "rows", "a", SIZES["rows"], 500, 4)
    recipe, reweighted = recipe_of(folder, web=2, rows=1), recipe_of(folder, web=1, rows=5)
    cases = {
        "undisturbed": [Leg(recipe, 12)],
        "resized": [Leg(recipe, 3), Leg(recipe, 7, {"loaders": 2}), Leg(recipe, 12, {"loaders": 1})],
        "reweighted": [Leg(recipe, 3), Leg(reweighted, 7), Leg(reweighted, 16, {"global_batch": 8, "micro_batch": 4})],
    }
    return recipe, run_legs(folder / "runs", (2, 3, 1), cases)


def test_a_resized_mixture_ends_with_the_bits_of_an_undisturbed_run_and_a_plain_loops_weights(trained):
    recipe, outcomes = trained
    assert_identical(outcomes["resized"][-1], outcomes["undisturbed"][0])
    assert_matches_plain(outcomes["resized"][-1], plain(recipe, 12))


@pytest.mark.parametrize(("case", "totals"), [("resized", (72, 36)), ("reweighted", (36, 99))])
def test_no_sample_of_a_source_comes_again_before_all_have(trained, case, totals):
    steps = [step for leg in trained[1][case] for step in leg.steps]
    for ids, total in zip(SIZES.values(), totals, strict=True):
        counts = torch.tensor([[step.metrics[str(n)] * step.weight for n in ids] for step in steps]).round().cumsum(0)
        assert (counts.max(1).values - counts.min(1).values).max() == 1
        assert counts[-1].sum() == total
