"""The optimizers and schedulers of torch and of popular libraries, against a plain loop and across resizes."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from elastic_fsdp.errors import RecipeError
from tests.support.engines import config, recipe, resumed, run_legs
from tests.support.plain import one_thread, train_plain
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

STOPS = (3, 7, 13)


@functools.cache
def library(name):
    if not name.startswith("timm."):
        return importlib.import_module(name)
    # timm's models import torchvision, which has no build on PyPI for torch's CPU wheel. Its optimizers need neither.
    package = ModuleType("timm")
    package.__path__ = importlib.util.find_spec("timm").submodule_search_locations
    sys.modules.update({"timm": package, "timm.models": SimpleNamespace(group_parameters=None)})
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["timm"], sys.modules["timm.models"]


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(library(module), name)


def model():
    """The middle matrix is large enough to be quantized and factored."""
    return nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 68), nn.Tanh(), nn.Linear(68, 1))


def optimizer(path, select=nn.Module.parameters, **options):
    return recipe(model=model, optimizer=lambda net: find(path)(list(select(net)), **{"lr": 0.003, **options}))


def wrapper(path, inner=torch.optim.Adam):
    return recipe(model=model, optimizer=lambda net: find(path)(inner(net.parameters(), 0.003)))


def scheduler(path, *args, **options):
    def make(inner):
        return find(path)(inner, *(each(inner) if each is two_parts else each for each in args), **options)

    return recipe(optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.05, momentum=0.9), scheduler=make)


def two_parts(inner):
    return [torch.optim.lr_scheduler.LinearLR(inner), torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)]


def matrices(net):
    return [p for p in net.parameters() if p.dim() == 2]


def by_dimensions(net):
    vectors = [p for p in net.parameters() if p.dim() == 1]
    return [{"params": matrices(net), "use_muon": True}, {"params": vectors, "use_muon": False}]


def each(make, module, names, *args, **options):
    return {f"{module}.{name}": make(f"{module}.{name}", *args, **options) for name in names.split()}


TORCH, SCHEDULERS, HF, MANY = "torch.optim", "torch.optim.lr_scheduler", "transformers", "pytorch_optimizer"
CASES = {
    **each(optimizer, TORCH, "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"),
    **each(optimizer, TORCH, "LBFGS SparseAdam"),
    **each(optimizer, TORCH, "Muon", matrices),
    **each(scheduler, SCHEDULERS, "ConstantLR LinearLR PolynomialLR ReduceLROnPlateau"),
    **each(scheduler, SCHEDULERS, "CosineAnnealingLR CosineAnnealingWarmRestarts StepLR", 5),
    **each(scheduler, SCHEDULERS, "LambdaLR MultiplicativeLR", lambda step: 0.97**step),
    **each(scheduler, SCHEDULERS, "ExponentialLR", 0.9),
    **each(scheduler, SCHEDULERS, "MultiStepLR", [2, 9]),
    **each(scheduler, SCHEDULERS, "CyclicLR", 0.01, 0.05, 2, scale_fn=lambda cycle: 1 / cycle),
    **each(scheduler, SCHEDULERS, "OneCycleLR", 0.05, 20),
    **each(scheduler, SCHEDULERS, "SequentialLR", two_parts, [4]),
    f"{SCHEDULERS}.ChainedScheduler": recipe(scheduler=lambda o: find(f"{SCHEDULERS}.ChainedScheduler")(two_parts(o))),
    **each(scheduler, "torch.optim.swa_utils", "SWALR", 0.01),
    **each(optimizer, HF, "Adafactor", lr=None),
    **each(scheduler, HF, "get_constant_schedule_with_warmup get_inverse_sqrt_schedule", 4),
    **each(scheduler, HF, "get_linear_schedule_with_warmup get_cosine_schedule_with_warmup", 4, 20),
    **each(scheduler, HF, "get_cosine_with_hard_restarts_schedule_with_warmup", 4, 20, 3),
    **each(scheduler, HF, "get_polynomial_decay_schedule_with_warmup", 4, 20),
    **each(scheduler, HF, "get_wsd_schedule", 4, 5, 14),
    **each(scheduler, f"{HF}.optimization", "GreedyLR"),
    **each(
        optimizer, "timm.optim", "AdaBelief Adafactor AdafactorBigVision AdamP Adan Adopt kron.Kron Lamb LaProp Lars"
    ),
    **each(optimizer, "timm.optim", "Lion MADGRAD Mars Muon NAdamW NvNovoGrad RMSpropTF SGDP SGDW"),
    **each(wrapper, "timm.optim", "Lookahead"),
    **each(scheduler, "timm.scheduler", "CosineLRScheduler TanhLRScheduler", 15, warmup_t=2, t_in_epochs=False),
    **each(scheduler, "timm.scheduler", "PolyLRScheduler", 15, noise_range_t=3),
    **each(scheduler, "timm.scheduler", "StepLRScheduler", 4, 0.5),
    **each(scheduler, "timm.scheduler", "MultiStepLRScheduler", [2, 9], 0.5),
    **each(scheduler, "timm.scheduler", "PlateauLRScheduler"),
    **each(optimizer, "torchao.optim", "Adam8bit AdamW8bit AdamW4bit AdamWFp8"),
    **each(optimizer, "schedulefree", "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree AdamWScheduleFreeReference"),
    **each(wrapper, "schedulefree", "ScheduleFreeWrapper ScheduleFreeWrapperReference", torch.optim.SGD),
    **each(optimizer, MANY, "AdaBelief AdaBound AdaFactor AdamP Adan AdEMAMix CAME DiffGrad Lamb LARS Lion MADGRAD"),
    **each(
        optimizer, MANY, "NovoGrad Ranger ScalableShampoo ScheduleFreeAdamW Shampoo SM3 SOAP SPlus StableAdamW Yogi"
    ),
    **each(optimizer, MANY, "DAdaptAdam Prodigy", lr=1.0, d0=1e-3),
    **each(optimizer, MANY, "Ranger21", num_iterations=20),
    **each(optimizer, MANY, "GaLore", matrices, rank=1, update_proj_gap=5, scale=0.25, projection_type="std"),
    **each(optimizer, MANY, "Muon", by_dimensions),
    **each(optimizer, MANY, "SAM", base_optimizer=torch.optim.SGD),
    **each(wrapper, MANY, "Lookahead OrthoGrad ScheduleFreeWrapper"),
    **each(scheduler, MANY, "CosineScheduler LinearScheduler", 20, 0.05, warmup_steps=3),
    **each(scheduler, MANY, "CosineAnnealingWarmupRestarts", 6, max_lr=0.05, warmup_steps=2),
    **each(scheduler, MANY, "REXScheduler", 20, 0.05),
}
REFUSED = {"LBFGS", "SparseAdam", "SAM", "ReduceLROnPlateau", "GreedyLR", "PlateauLRScheduler"}


def uncompiled():
    return torch.compiler.set_stance("force_eager")


def train(directory, names, **settings):
    cases = {name: resumed(CASES[name], STOPS, around=uncompiled, settings=settings) for name in names}
    with patch("tests.support.engines.run_ranks", functools.partial(run_ranks, timeout=1500)):
        return run_legs(directory, (2, 3, 1), cases)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    chosen = [item.callspec.params["name"] for item in request.session.items if item.function is test_it_trains]
    return train(tmp_path_factory.mktemp("runs"), chosen)


def test_all_of_torch_is_listed_and_nine_in_ten_train():
    bases = {TORCH: torch.optim.Optimizer, SCHEDULERS: torch.optim.lr_scheduler.LRScheduler}
    for module, base in bases.items():
        names = [n for n in library(module).__all__ if isinstance(find(f"{module}.{n}"), type) and n != base.__name__]
        assert {f"{module}.{name}" for name in names} <= CASES.keys()
    assert len(CASES) >= 65 and len(REFUSED) <= len(CASES) / 10


@pytest.mark.parametrize("name", CASES)
def test_it_trains(runs, name, record_property, tmp_path):
    if name.startswith("timm.") and not importlib.util.find_spec("timm"):
        pytest.skip("needs timm: pip install --no-deps timm")
    legs = runs[name]
    record_property("outcome", [(leg.exact, leg.notices, str(leg.error)) for leg in legs])
    if (kind := name.rpartition(".")[2]) in REFUSED:
        assert all(leg.refused(RecipeError, kind) and not leg.steps for leg in legs)
        return
    assert all(leg.checkpoint for leg in legs)
    with uncompiled(), one_thread():
        start, expected = (
            train_plain(CASES[name], config(), steps, accumulate=True).weights for steps in (0, STOPS[-1])
        )
    if not all(leg.exact for leg in legs):
        found = legs[-1].full["model"]
        change, error = (max((other[key] - expected[key]).abs().max() for key in expected) for other in (start, found))
        # Muon works in bfloat16, where another order of the gradient sum moves a plain loop's result by up to 1%.
        assert error <= (3e-2 if kind == "Muon" else 1e-3) * change
        assert any(leg.said("only up to rounding") for leg in legs)
        legs = train(tmp_path, [name], exact=True)[name]
    assert all(leg.exact for leg in legs)
    torch.testing.assert_close(legs[-1].full["model"], expected, atol=0, rtol=0)
