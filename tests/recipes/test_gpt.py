import dataclasses
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from elastic_fsdp import Config
from elastic_fsdp.flags import parse
from elastic_fsdp.recipes import gpt
from elastic_fsdp.recipes.language import Schedule
from tests.support.recipes import train_on_ranks

TINY = {"layers": 1, "width": 32, "seq_len": 16}


def test_it_learns_the_default_text_the_same_at_any_world_size():
    size = "--layers 1 --width 32 --seq-len 16 --dropout 0.1 --holdout 8"
    recipe, config = parse(f"--run unused --steps 15 --global-batch 12 --lr 1e-2 --max-grad-norm 1 {size}".split())

    def on_meta():
        with torch.device("meta"):
            return recipe.model()

    runs = (recipe, config), (dataclasses.replace(recipe, model=on_meta), config)
    for one, two in zip(train_on_ranks(1, *runs), train_on_ranks(2, *runs), strict=True):
        assert one["before"]["loss"] == pytest.approx(math.log(256), abs=0.1)
        assert one["after"]["loss"] < 4
        torch.testing.assert_close(one["weights"], two["weights"], rtol=0, atol=0)


def test_rows_of_unequal_length_train_as_in_a_plain_loop(tmp_path):
    rows = ["a", "hello there", "", "xyz", "the quick brown fox jumps", "ok"]
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"text": "{row}"}}\n' for row in rows))
    recipe = gpt(data=tmp_path, **TINY)
    (result,) = train_on_ranks(2, (recipe, Config(run="unused", steps=3, global_batch=6, micro_batch=2)))

    torch.manual_seed(0)
    model = recipe.model()
    optimizer = recipe.optimizer(model)
    scheduler, losses = recipe.scheduler(optimizer), []
    sequences = [torch.tensor(list((row + "\n" if len(row) <= 16 else row[:16]).encode())) for row in rows if row]
    for _ in range(3):
        logits = torch.cat([model(sequence[None, :-1])[0] for sequence in sequences])
        loss = F.cross_entropy(logits, torch.cat([sequence[1:] for sequence in sequences]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    assert result["losses"] == pytest.approx(losses, abs=1e-5)


def test_it_cannot_see_the_byte_that_it_predicts():
    model, tokens = gpt(**TINY).model(), torch.arange(16)[None]
    other = tokens.clone()
    other[0, 9] = 200
    assert (model(tokens) != model(other)).any(-1)[0].tolist() == [False] * 9 + [True] * 7


def test_a_large_model_is_built_without_its_weights():
    assert all(parameter.is_meta for parameter in gpt(layers=12, width=768).model().parameters())


def test_the_holdout_is_never_trained_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ids.jsonl").write_text("".join(f'{{"input_ids": [{number}, 0]}}\n' for number in range(100)))
    Path("eval.txt").write_text("abc")

    def firsts(**options):
        recipe = gpt(data="ids.jsonl", **options)
        return [make and [int(sample[0]) for sample in make()] for make in (recipe.data, recipe.eval_data)]

    numbers = list(range(100))
    assert firsts() == [numbers[:95], numbers[95:]]
    assert firsts(holdout=2) == [numbers[:98], numbers[98:]]
    assert firsts(holdout=0) == [numbers, None]
    assert firsts(eval_data="eval.txt") == [numbers, [ord("a")]]


def test_the_rate_warms_up_and_decays_only_on_request():
    assert [Schedule(2, None)(step) for step in (0, 1, 2, 10**6)] == [0.5, 1, 1, 1]
    assert [Schedule(0, 100)(step) for step in (0, 50, 100, 10**6)] == pytest.approx([1, 0.55, 0.1, 0.1])


def test_the_rate_can_stay_at_its_peak_and_then_fall_to_nothing(caplog):
    schedule = Schedule.of(2, 4, 8)
    assert [schedule(step) for step in range(9)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]
    assert not caplog.text and schedule(9) == 0 and "nothing is learned" in caplog.text
