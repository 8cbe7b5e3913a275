"""Evaluation over a whole set: outputs, metrics and decoding, each against the unsharded model."""

import functools
from collections import namedtuple
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch
import torchmetrics
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import default_collate

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.storage import Storage
from elastic_fsdp.training import outputs
from elastic_fsdp.training.passes import gathers
from tests.support.engines import Block, Leg, Net, adamw, assert_identical, mse, recipe, run_legs, samples
from tests.support.in_process import fit, of_kind

WORLDS = (1, 2, 3)
COUNT = 37  # 19 micro-batches, the last one short, so that 2 and 3 ranks both run fillers.
STEPS = 3
END = 3  # The token that ends a text.
Pair = namedtuple("Pair", "scores labels")


def labelled(count=COUNT):
    return [sample | {"label": int(sample["x"][2] + sample["y"] > 0)} for sample in samples(count)]


def scored(model, batch):
    return Pair(model(batch["x"])[:, 0].sigmoid(), batch["label"])


def case(look, build=Net, loss=mse, data=samples, blocks=None, around=None, **settings):
    """Call `look(job, model)` before the last step. What it returns on each rank is `observed`."""
    seen = []

    def train(job):
        model = job.shard(build(), blocks=blocks)
        optimizer = adamw(model)
        job.track(optimizer=optimizer)
        for step in job.steps(data()):
            if step.number == STEPS:
                seen.append(
                    (look(job, model), {name: p.full_tensor().detach().clone() for name, p in model.named_parameters()})
                )
            for batch in step:
                step.backward(loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()

    return Leg(train, STEPS, {"exact": True, **settings}, after=lambda _: seen[0], around=around)


def every_form(job, model):
    def function(batch):
        ids = batch["id"]
        return {
            "pair": scored(model, batch),
            "ids": ids.numpy(),
            "words": [f"sample {number}" for number in ids.tolist()],
            "ragged": ids[:, None].expand(-1, 1 + ids[0] % 3),
            "kept": ids[ids % 5 == 0],
            "first": ids[0],
            "training": model.training,
            "random": torch.rand(len(ids)),
        }

    return job.collect(labelled(), function)


def classification():
    kinds = (torchmetrics.AUROC, torchmetrics.AveragePrecision, torchmetrics.StatScores, torchmetrics.Accuracy)
    return torchmetrics.MetricCollection([kind("binary") for kind in kinds])


class Order:
    def __init__(self):
        self.ids = []

    def update(self, ids):
        self.ids += ids.tolist()

    def compute(self):
        return self.ids


def metrics_every_way(job, model):
    found = {}
    for count in (COUNT, 2):  # With 2, all ranks but one have only fillers.
        data, metric = labelled(count), classification()
        for _ in range(2):
            found["into", count] = job.collect(data, functools.partial(scored, model), into=metric)

        def loss(batch, metric=metric):
            metric.update(*scored(model, batch))
            return mse(model, batch)

        job.evaluate(data, loss)
        found["in the loss", count] = metric.compute()
        metric.reset()
        job.collect(data, lambda batch, metric=metric: metric(*scored(model, batch)) and None)
        found["called", count] = metric.compute()
        metric.reset()
        pair = job.collect(data, functools.partial(scored, model))
        metric.update(*pair)
        found["afterwards", count] = metric.compute()
        metric.reset()
        if count == COUNT:
            metric.update(*(each[job.rank :: job.world_size] for each in pair))
            found["divided by hand", count] = metric.compute()

    total, retrieval = torchmetrics.SumMetric(), torchmetrics.retrieval.RetrievalMAP()
    job.collect(labelled(12), lambda batch: total.update(len(batch["id"])))  # The ranks' parts are equal.
    job.collect(labelled(), lambda batch: retrieval.update(*scored(model, batch), batch["id"] * 0))
    with patch.object(outputs, "MAX_BYTES", 1):
        order = job.collect(labelled(), lambda batch: {"ids": batch["id"]}, into=Order())
    return found, total.compute().item(), retrieval.compute().item(), order


def counts_in_training(job):
    model, total = job.shard(Net()), torchmetrics.SumMetric()
    for step in job.steps(samples()):
        for batch in step:
            step.backward(mse(model, batch))
            total.update(batch["id"].new_ones(len(batch["id"])))
    job.log({"samples": total.compute()})


def by_set(model, data, job):
    pair = job.collect(data, functools.partial(scored, model))
    job.evaluate(data, functools.partial(mse, model))
    job.log({"samples": len(pair.labels), "training": model.training})
    auc = torchmetrics.AUROC("binary")
    auc.update(*pair)
    return {"auc": roc_auc_score(pair.labels, pair.scores), "torchmetrics": auc.compute()}


def named_sets():
    return {"large": labelled(), "small": labelled(11)}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": 7, "eos_token_id": END, "pad_token_id": 0, "initializer_range": 0.5}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2, "vocab_size": 7}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, eos_token_id=END, decoder_start_token_id=0)
    )


def texts(count=20):
    return list(torch.randint(1, 7, (count, 4), generator=torch.Generator().manual_seed(2)))


def next_token(model, batch):
    return model(batch, labels=batch).loss


def generate(model, batch):
    def rows(prompts, **options):
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=6, **options).tolist()

    return {
        "greedy": rows(batch),
        "sampled one by one": [row for prompt in batch for row in rows(prompt[None], do_sample=True)],
        "beams": rows(batch, num_beams=2),
    }


def decodes(build, **fields):
    def look(job, model):
        return job.collect(texts(7), functools.partial(generate, model))

    return case(look, build, next_token, texts, **fields)


def with_room(nbytes):
    return lambda: patch.object(gathers, "free_bytes", lambda _: nbytes)


class Nested(Net):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(Block(), Block()))


def sharded_by_hand():
    model = Nested()
    fully_shard(list(model.blocks[0]))
    fully_shard(model.blocks[1][0], reshard_after_forward=False)
    fully_shard(model.blocks[1][1])
    model.blocks[1][0].set_modules_to_forward_prefetch([model.blocks[1][1]])
    return model


def wander(model, batch):
    """Each micro-batch runs other blocks, and some run none."""
    x = model.stem(batch["x"])
    for number in range(first := int(batch["id"][0]) // 2, first + first % 4):
        x = model.blocks[1][number % 2](x) if number % 3 == 0 else model.blocks[number % 2](x)
    return x


def wanders(build, **fields):
    return case(lambda job, model: job.collect(samples(15), functools.partial(wander, model)), build, **fields)


def nested_blocks(model):
    return [*model.blocks, *model.blocks[1]]


def most_whole(job, model):
    """How many blocks are whole after each of three calls."""

    def function(batch):
        units = [block._get_fsdp_state()._fsdp_param_group for block in model.blocks]
        return [[sum(unit.is_unsharded for unit in units) for _ in range(3) if model(batch["x"]) is not None]]

    return job.collect(samples(4), function)


def plain_generate(job, model, own_prompts=False):
    prompts = texts(1)[0][None]
    return model.generate(
        prompts, max_new_tokens=4 + own_prompts * job.rank, eos_token_id=-1, synced_gpus=False
    ).tolist()


def both_weights(job, model):
    def errors(batch):
        return (model(batch["x"]) - batch["y"]).square()

    collected = [job.collect(samples(5), errors, raw=raw).mean().item() for raw in (False, True)]
    return collected, [
        job.evaluate(samples(5), functools.partial(mse, model), raw=raw)["loss"] for raw in (False, True)
    ]


def names_of_tuples(job, model):
    data = [(torch.zeros(5), f"sample {number}") for number in range(6)]
    return job.collect(data, lambda batch: (batch.pop(), ("a", "b")))


def with_scale():
    model = Net()
    model.scale = nn.Parameter(torch.tensor(2.0))
    return model


def scaled(model, batch):
    return model.blocks[0].linear.bias.sum() + model.scale * mse(model, batch)


def inferring(look):
    """Call `look(job, model)` before the first gather, as an evaluation of a checkpoint does."""

    def train(job):
        model = job.shard(with_scale())
        job.track(optimizer=(optimizer := adamw(model)))
        for step in job.steps(samples()):
            if step.number == 1:
                job.log({"seen": look(job, model)})
            for batch in step:
                step.backward(scaled(model, batch))
            optimizer.step()
            optimizer.zero_grad()

    return Leg(train, 2)


def backwards_on_some(job, model, mode):
    """Rank 1 lends its shards of the first block before it has ever run that."""

    @mode()
    def function(batch):
        x = model.stem(batch["x"])
        for block in model.blocks[:: -1 if batch["id"][0] else 1]:
            x = block(x)
        return x + model.blocks[0].linear.bias

    return job.collect(samples(4), function).sum()


def around_evaluate(job, model, mode):
    with mode():
        return job.evaluate(samples(4), functools.partial(scaled, model))["loss"]


def called_directly(_, model, mode):
    with mode():
        return model(torch.ones(5)).item()


def self_taught(model, batch, mode):
    with mode():
        target = model(batch["x"].flip(1))
    return mse(model, batch | {"y": target.clone()})


MODES = (torch.inference_mode, torch.no_grad)
INFERRING = {
    f"in training, {mode.__name__}": Leg(recipe(loss=functools.partial(self_taught, mode=mode)), 2) for mode in MODES
} | {
    f"{look.__name__}, {mode.__name__}": inferring(functools.partial(look, mode=mode))
    for look in (backwards_on_some, around_evaluate, called_directly)
    for mode in MODES
}


def votes_in_evaluation(engine):
    with patch.object(gathers.Gathers, "_highest", autospec=True, side_effect=gathers.Gathers._highest) as votes:
        return engine.evaluate()["loss"], votes.call_count


def by_job(model, data, job):
    job.evaluate(data, functools.partial(mse, model))


def too_much(job, model):
    calls = []
    with patch.object(outputs, "MAX_BYTES", 10_000), pytest.raises(RecipeError, match=r"limit is.*into=metric"):
        job.collect(samples(), lambda batch: calls.append(1) or torch.zeros(1000))
    return len(calls)


BLOCK_BYTES = 4 * (7 * 7 + 7)
CASES = {
    "forms": case(every_form),
    "undisturbed": case(lambda *_: None),
    "metrics": case(metrics_every_way),
    "in training": Leg(counts_in_training, STEPS),
    "sets": Leg(recipe(eval_data=named_sets, evaluate=by_set), STEPS, {"exact": True}, after=lambda e: e.evaluate()),
    "llama": decodes(llama),
}
ON_THREE = {
    "average": case(both_weights, weight_average=0.5),
    "nested": wanders(Nested, blocks=nested_blocks, around=with_room(0)),
    "nested, some room": wanders(Nested, blocks=nested_blocks, around=with_room(2 * BLOCK_BYTES)),
    "by hand": wanders(sharded_by_hand, exact=False),
    "room for one": case(most_whole, around=with_room(2 * BLOCK_BYTES)),
    "plain generate": case(plain_generate, llama, next_token, texts),
    "too much": case(too_much),
    "tuples": case(names_of_tuples),
    "collate": case(lambda job, _: job.evaluate(range(7), torch.mean, collate=torch.Tensor)),
    "plain recipe": Leg(recipe(eval_data=lambda: samples(7)), 1, after=votes_in_evaluation),
    "recipe that may decode": Leg(recipe(eval_data=lambda: samples(7), evaluate=by_job), 1, after=votes_in_evaluation),
    **INFERRING,
    "own prompts": case(functools.partial(plain_generate, own_prompts=True), llama, next_token, texts),
}
REFUSED = {
    "own share": (lambda job, _: job.collect(samples(5)[job.rank :: 2], len), "sets of 2 and of 3 samples"),
    "no metric": (lambda job, _: job.collect(samples(), len, into=sum), "update() and compute()"),
    "other forms": (lambda job, _: job.collect(samples(3), lambda b: {len(b["id"]): 1}), "the same form"),
    "one rank": (lambda job, _: job.rank or torchmetrics.SumMetric().compute(), "compute() of a SumMetric"),
    "an object": (lambda job, _: job.collect(samples(), lambda _: object()), "returned a object"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = {}
    for world in WORLDS:
        on_one = {"llama, undisturbed": case(lambda *_: None, llama, next_token, texts)}
        cases = CASES | {1: on_one, 2: {name: case(look) for name, (look, _) in REFUSED.items()}, 3: ON_THREE}[world]
        legs = run_legs(tmp_path_factory.mktemp("collect"), [world], {name: [leg] for name, leg in cases.items()})
        found[world] = {name: outcome for name, [outcome] in legs.items()}
    return found


def looked(outcome, build=Net):
    """What the ranks have seen, and an unsharded model with the weights of that moment."""
    assert outcome.checkpoint
    (seen, weights), *others = outcome.observed
    assert all(repr(other) == repr(seen) for other, _ in others)
    model = build().eval().requires_grad_(False)
    model.load_state_dict(weights, strict=False)
    return seen, model


def in_a_plain_loop(data, function):
    for index, start in enumerate(range(0, len(data), 2)):
        seed_all(0, 0, index, "evaluation")
        yield function(default_collate(data[start : start + 2]))


def assert_generated(seen, model):
    parts = list(in_a_plain_loop(texts(7), functools.partial(generate, model)))
    assert seen == {key: [row for part in parts for row in part[key]] for key in parts[0]}
    assert len(set(map(len, seen["sampled one by one"]))) > 1


@pytest.mark.parametrize("world", WORLDS)
class TestAtEachWorldSize:
    def test_every_sample_comes_once_and_in_order(self, results, world):
        seen, model = looked(results[world]["forms"])
        ids = list(range(COUNT))
        plain = list(
            in_a_plain_loop(labelled(), lambda batch: (scored(model, batch).scores, torch.rand(len(batch["x"]))))
        )
        assert torch.equal(seen["pair"].scores, torch.cat([scores for scores, _ in plain]))
        assert torch.equal(seen["random"], torch.cat([drawn for _, drawn in plain]))
        assert seen["ids"].tolist() == ids and seen["words"] == [f"sample {number}" for number in ids]
        assert [row.tolist() for row in seen["ragged"]] == [[n] * (1 + n // 2 * 2 % 3) for n in ids]
        assert seen["kept"].tolist() == ids[::5] and seen["first"].tolist() == ids[::2]
        assert seen["training"] == [False] * 19

    def test_auc_of_each_named_set_is_scikit_learns(self, results, world):
        outcome, model = results[world]["sets"], Net().requires_grad_(False)
        model.load_state_dict(outcome.full["model"])
        expected = {}
        for name, data in named_sets().items():
            batch = default_collate(data)
            auc = roc_auc_score(batch["label"], scored(model, batch).scores)
            values = {
                "auc": auc,
                "torchmetrics": auc,
                "loss": mse(model, batch).item(),
                "samples": len(data),
                "training": 0,
            }
            expected |= {f"{name}/{key}": value for key, value in values.items()}
        assert 0 < expected["large/auc"] < 1 and outcome.observed[0]["large/auc"] == expected["large/auc"]
        assert outcome.observed == [pytest.approx(expected, abs=1e-6)] * world
        assert outcome.observed[0] == results[1]["sets"].observed[0]

    def test_torchmetrics_counts_each_sample_once_however_it_is_fed(self, results, world):
        (found, total, retrieval, order), model = looked(results[world]["metrics"])
        assert len(found) == 9
        for (way, count), values in found.items():
            metric = classification()
            metric.update(*scored(model, default_collate(labelled(count))))
            torch.testing.assert_close(values, metric.compute(), msg=lambda text, way=way: f"{way}: {text}")
        scores, labels = scored(model, default_collate(labelled()))
        assert found["into", COUNT]["BinaryAUROC"] == pytest.approx(roc_auc_score(labels, scores))
        assert retrieval == pytest.approx(average_precision_score(labels, scores))
        assert total == 12 and order == list(range(COUNT))
        assert results[world]["in training"].evaluations == {STEPS: {"eval/samples": 9 * STEPS}}
        assert results[world]["in training"].said("SumMetric", "several steps", "resume")
        assert not results[world]["metrics"].said("several steps")

    def test_evaluating_leaves_the_bits_of_training_alone(self, results, world):
        for name in results[world].keys() & {"forms", "metrics", "room for one", "too much"}:
            assert_identical(results[world][name], results[1]["undisturbed"])
        assert_identical(results[world]["llama"], results[1]["llama, undisturbed"])
        assert results[world]["llama"].exact


@pytest.mark.parametrize("world", WORLDS)
def test_generated_text_is_the_unsharded_models(results, world):
    assert_generated(*looked(results[world]["llama"], llama))
    assert not results[world]["llama"].said("collective")


@pytest.mark.long
def test_so_it_is_with_no_room_for_blocks_and_with_an_encoder(tmp_path):
    legs = {llama: decodes(llama, around=with_room(0), activation_checkpointing=True), t5: decodes(t5)}
    results = run_legs(tmp_path, [3], {build.__name__: [leg] for build, leg in legs.items()})
    for build in legs:
        assert_generated(*looked(results[build.__name__][0], build))


@pytest.mark.parametrize("name", ["nested", "nested, some room", "by hand"])
def test_each_micro_batch_may_run_other_blocks(results, name):
    seen, model = looked(results[3][name], Nested)
    assert torch.equal(seen, torch.cat(list(in_a_plain_loop(samples(15), functools.partial(wander, model)))))


def test_blocks_stay_whole_from_their_second_run_as_far_as_there_is_room(results):
    assert looked(results[3]["room for one"])[0] == [[0, 1, 1]] * 2


def test_generate_between_steps_works_if_all_ranks_do_the_same(results):
    seen, model = looked(results[3]["plain generate"], llama)
    assert seen == model.generate(texts(1)[0][None], max_new_tokens=4, eos_token_id=-1).tolist()
    assert results[3]["own prompts"].refused(RecipeError, "called a model", "job.collect")


def test_strings_that_torch_has_collated_into_a_tuple_are_rows(results):
    assert looked(results[3]["tuples"])[0] == ([f"sample {number}" for number in range(6)], (["a"] * 3, ["b"] * 3))


def test_evaluate_takes_a_collate_of_its_own(results):
    assert looked(results[3]["collate"])[0] == {"loss": 3}


def test_a_recipes_own_loss_takes_no_votes(results):
    (loss, votes), (same, more) = (results[3][name].observed[0] for name in ("plain recipe", "recipe that may decode"))
    assert loss == same and votes == 0 < more


@pytest.mark.parametrize("look", ["backwards_on_some", "around_evaluate", "called_directly", "in training"])
def test_inference_mode_works_also_before_any_training(results, look):
    ours, usual = (results[3][f"{look}, {mode}"] for mode in ("inference_mode", "no_grad"))
    assert_identical(ours, usual)
    assert ours.steps[0].metrics == usual.steps[0].metrics


def test_too_large_a_result_is_refused_after_one_micro_batch(results):
    assert looked(results[3]["too much"])[0] == 1


def test_collect_takes_the_average_of_the_weights_as_evaluate_does(results):
    (collected, evaluated), _ = looked(results[3]["average"])
    assert collected == pytest.approx(evaluated) and evaluated[0] != pytest.approx(evaluated[1])


def with_lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def in_bf16():
    model = llama()
    for parameter in model.parameters():  # The buffers stay as they are.
        parameter.data = parameter.data.bfloat16()
    return model


def with_quick_compiler():
    return patch.object(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


@pytest.mark.long
def test_text_is_the_same_under_other_settings(tmp_path):
    variants = {
        "two groups of shards": (llama, llama, {"shard_size": 2, "exact": False, "around": with_room(0)}),
        "lora": (with_lora, with_lora, {}),
        "bf16": (llama, in_bf16, {"precision": "bf16"}),
        "offloaded": (llama, llama, {"cpu_offload": True}),
        "compiled": (llama, llama, {"compile": True, "around": with_quick_compiler}),
    }
    results = run_legs(
        tmp_path, [4], {name: [decodes(build, **fields)] for name, (build, _, fields) in variants.items()}
    )
    for name, (_, unsharded, _) in variants.items():
        assert_generated(*looked(results[name][0], unsharded))


@pytest.mark.parametrize("name", REFUSED)
def test_mistakes_are_named(results, name):
    assert results[2][name].refused(RecipeError, REFUSED[name][1])


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 2)), min_size=1, max_size=5), st.booleans())
def test_joining_keeps_every_row(shapes, arrays):
    parts = [torch.rand(shape).numpy() if arrays else torch.rand(shape) for shape in shapes]
    [joined] = outputs.join([None, *({"field": (part,)} for part in parts)])["field"]
    assert [row.tolist() for row in joined] == [row for part in parts for row in part.tolist()]
    assert isinstance(joined, np.ndarray | torch.Tensor) == (len({width for _, width in shapes}) == 1)


def test_keep_best_goes_by_a_metric_of_evaluate(tmp_path):
    def evaluate(model, data, job):
        job.log_text("ids", str(job.collect(data, lambda ids: ids, collate=lambda rows: [row["id"] for row in rows])))
        return {"score": -abs(job.step - 2)}

    program = recipe(eval_data=lambda: {"few": samples(3)}, evaluate=evaluate)
    options = {"steps": 4, "eval_every": 1, "keep": 1, "keep_best": "max:few/score"}
    events = fit(str(tmp_path), program, **options)
    assert of_kind(events, "evaluation", "metrics") == [{"eval/few/score": value} for value in (-1, 0, -1, -2)]
    assert set(of_kind(events, "text", "name")) == {"few/ids"} and of_kind(events, "text", "texts")[0] == ["[0, 1, 2]"]
    assert [commit.step for commit in RunLog(Storage(str(tmp_path))).commits] == [2, 4]
    with pytest.raises(RecipeError, match="eval_data"):
        fit(str(tmp_path / "other"), recipe(evaluate=evaluate), steps=1)
