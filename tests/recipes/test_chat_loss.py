"""Training on chat data gives what transformers computes, conversation by conversation, from a template's own marks."""

import pytest
import torch

from elastic_fsdp import Config
from elastic_fsdp.checkpoint import load_full
from elastic_fsdp.recipes import huggingface
from tests.support.chat_models import save_chat_model, write_rows
from tests.support.chat_templates import ROWS, SYSTEM, assistant, source, user
from tests.support.engines import Leg, run_legs
from tests.support.in_process import fit, of_kind

transformers = pytest.importorskip("transformers")

PLAIN = [
    {
        "messages": [SYSTEM] * (n % 2)
        + [user(f"Say {n}." * (n + 1)), assistant("Yes, é. " * (7 - n) + str(n))] * (1 + n % 3)
    }
    for n in range(7)
]
WITH_TOOLS = [*PLAIN[:2], ROWS["tool"], *PLAIN[2:5], ROWS["tools in a row"], *PLAIN[5:]]
TEMPLATES = {
    "qwen2_5": WITH_TOOLS,
    "llama3_1": WITH_TOOLS,
    "qwen3_instruct_2507": WITH_TOOLS,
    "gemma3": PLAIN,
    "smollm2": PLAIN,
}
SETTINGS = {"steps": 3, "global_batch": 3, "micro_batch": 2, "shuffle": False, "loaders": 0, "max_grad_norm": 1.0}
LR = 1e-3


class Case:
    def __init__(self, folder, name, pack):
        self.model = save_chat_model(folder / "model", source(name))
        self.conversations = [self._marked(name, row) for row in TEMPLATES[name]]
        data = write_rows(folder / "chat.jsonl", TEMPLATES[name])
        longest = max(len(ids) for ids, _ in self.conversations)
        self.recipe = huggingface(model=self.model, data=data, pack=pack, seq_len=longest + 40, lr=LR, warmup_steps=0)
        self.samples = [self._members(sample) for sample in self.recipe.data()]
        assert sorted(n for members in self.samples for n in members) == list(range(len(self.conversations)))
        assert (max(map(len, self.samples)) > 1) == pack

    def _marked(self, name, row):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        twin = {"chat_template": source(f"{name}_training"), "return_assistant_tokens_mask": True}
        encoded = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=True, **twin)
        ids = torch.tensor(encoded["input_ids"])
        return ids, ids.where(torch.tensor(encoded["assistant_masks"]).bool(), -100)

    def _members(self, sample):
        """The conversations whose inputs a sample has, told by nothing but those."""
        starts = (sample["position_ids"] == 0).nonzero().flatten().tolist()
        needed = [ids[: (labels >= 0).nonzero().max()] for ids, labels in self.conversations]
        rests = [sample["input_ids"][start:] for start in starts]
        return [next(n for n, ids in enumerate(needed) if torch.equal(rest[: len(ids)], ids)) for rest in rests]

    def assert_as_transformers(self, losses, weights):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=LR, betas=(0.9, 0.95), weight_decay=0.0)
        config = Config(run="unused", **SETTINGS)
        expected = []
        for step in range(config.steps):
            numbers = range(step * config.global_batch, (step + 1) * config.global_batch)
            batch = [self.conversations[n] for number in numbers for n in self.samples[number % len(self.samples)]]
            count = sum(int((labels[1:] >= 0).sum()) for _, labels in batch)
            loss = sum(model(ids[None], labels=labels[None], num_items_in_batch=count).loss for ids, labels in batch)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
            optimizer.step()
            expected.append(loss.item())
        assert losses == pytest.approx(expected, abs=1e-5, rel=0)
        torch.testing.assert_close(weights, model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("pack", [False, True], ids=["alone", "packed"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_losses_and_the_weights_are_those_of_transformers(tmp_path, name, pack):
    case, run = Case(tmp_path, name, pack), str(tmp_path / "run")
    losses = [metrics["loss"] for metrics in of_kind(fit(run, case.recipe, **SETTINGS), "step", "metrics")]
    case.assert_as_transformers(losses, load_full(run)["model"])


@pytest.mark.long
def test_and_so_on_two_and_then_three_ranks(tmp_path):
    cases = {str(pack): Case(tmp_path / str(pack), "qwen2_5", pack) for pack in (False, True)}
    legs = {name: [Leg(case.recipe, until, SETTINGS) for until in (1, 3)] for name, case in cases.items()}
    for name, outcomes in run_legs(tmp_path, (2, 3), legs).items():
        losses = [step.metrics["loss"] for outcome in outcomes for step in outcome.steps]
        cases[name].assert_as_transformers(losses, outcomes[-1].full["model"])
