import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import pytest

from elastic_fsdp import CheckReport, Config, ElasticTrainer
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.flags import parse, parse_command
from elastic_fsdp.train import main

RECIPES = """
from __future__ import annotations
import dataclasses, enum
from pathlib import Path
from typing import Literal
from elastic_fsdp import Recipe
import elastic_fsdp

class Act(enum.Enum):
    RELU = 1
    GELU = 2

@dataclasses.dataclass
class Shape:
    depth: int

def showing(value):
    return Recipe(model=lambda: value, optimizer=print, data=list, loss=print)

plain = showing("plain")
number = 3

def typed(steps, lr: float = 0.1, name="x", bias: bool = True, cap: int | None = 5, bits: Literal[4, 8] = 4,
          act: Act = Act.RELU, betas: tuple[float, float] = (0.9, 0.99), tags: list[str] = [],
          folder: Path = Path("data"), shape: Shape | None = None) -> Recipe:
    '''Train my model.

    Args:
        lr: The rate, 100% mine.
    '''
    return showing(locals())

def loose(betas=(0, 0.99), sizes=[1, 2], rates={"head": 0.1}, seed=42, global_batch=256): return showing(locals())
def needs(size: int): return plain
def untyped(size): return plain
def clashing(config: str = ""): return plain
def checking(check: bool = False): return showing(check)
def forgetful(): pass
def own(job, steps, run, lr: float = 0.1): return locals()
def annotated(context: elastic_fsdp.Job, /, lr=0.1): return locals()
def for_type_checkers(context: Job, lr=0.1): return locals()
def closure(lr=0.1): return lambda job: {"lr": lr}
def job_flag(job: str): return showing(job)
def job_default(job="a"): return showing(job)
def job_last(lr: float, job): pass
def job_optional(job: elastic_fsdp.Job | None = None): pass
def job_and_recipe(job) -> Recipe: pass
def failing():
    return 1 / 0
"""
BASE = "--run s3://bucket/a --steps 7 --recipe recipes.py:plain"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "recipes.py").write_text(RECIPES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])


def parsed(line):
    return parse(shlex.split(line))


def test_every_setting_is_a_flag_and_a_key():
    _, config = parsed(
        f"{BASE} --workers 2:8 --global_batch=256 --no-shuffle --exact --standby False --max-grad-norm 1e-1 "
        "--resources CPU=4 GPU=0.5 --node-labels 'zone=in(a,b)' --allow-changes model,data seed "
        "--checkpoint-every 100 --eval-every None --precision bf16"
    )
    assert config == Config(
        run="s3://bucket/a",
        steps=7,
        workers=(2, 8),
        global_batch=256,
        shuffle=False,
        exact=True,
        standby=False,
        max_grad_norm=0.1,
        resources={"CPU": 4, "GPU": 0.5},
        node_labels={"zone": "in(a,b)"},
        allow_changes=("model", "data", "seed"),
        checkpoint_every=100,
        precision="bf16",
    )
    for name in ("all.json", "all.yaml"):
        Path(name).write_text(config.model_dump_json())
        assert parsed(f"--config {name} --recipe recipes.py:plain")[1] == config


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yaml",
            "recipe: recipes.py:typed\nsteps: 3\nworkers: 2:8\nglobal-batch: 8\nlr: 1e-3\nname: no\ncap:\ntags:",
        ),
        (
            "a.toml",
            'recipe="recipes.py:typed"\nsteps=3\nworkers=[2,8]\nglobal_batch=8\nlr=1e-3\nname="no"\ncap="None"',
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_the_file(name, text, encoding):
    Path(name).write_text(text, encoding=encoding, newline="\r\n")
    recipe, config = parsed(f"--run here --config {name} --steps 9")
    assert config == Config(run=Path.cwd() / "here", steps=9, workers=(2, 8), global_batch=8)
    assert [recipe.model()[key] for key in ("steps", "lr", "name", "cap")] == [9, 0.001, "no", None]


def test_a_functions_parameters_are_flags():
    flags = "--lr -0.5 --name 12 --no-bias --cap None --bits 8 --act GELU --betas 0.8 0.9 --tags a,b c"
    values = parsed(f"""{BASE} --recipe recipes.py:typed {flags} --shape '{{"depth": 2}}'""")[0].model()
    assert (values.pop("act").name, values.pop("shape").depth) == ("GELU", 2)
    assert values == {
        "steps": 7,
        "lr": -0.5,
        "name": "12",
        "bias": False,
        "cap": None,
        "bits": 8,
        "betas": (0.8, 0.9),
        "tags": ["a,b", "c"],
        "folder": Path.cwd() / "data",
    }


def test_help_shows_every_setting_and_the_recipes_flags(capsys):
    with pytest.raises(SystemExit) as caught:
        main(["--recipe", "recipes.py:typed", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert caught.value.code == 0
    assert all(f"--{name.replace('_', '-')} " in text for name in Config.model_fields)
    assert "Train my model. --lr X The rate, 100% mine. (default: 0.1)" in text


def test_a_module_is_imported_by_name(monkeypatch, tmp_path):
    Path("recipes.py").rename("my_recipes_module.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert parsed(f"{BASE} --recipe my_recipes_module:plain")[0].model() == "plain"
    del sys.modules["my_recipes_module"]


def test_a_recipe_file_and_its_neighbours_reach_a_node_that_has_neither(tmp_path):
    files = {
        "random.py": "import helper\nfrom parts.deep import Net\nfrom elastic_fsdp import Recipe\n"
        "recipe = Recipe(model=Net, optimizer=print, data=lambda: helper.rows(), loss=print)",
        "helper.py": "def rows(): return [1, 2]",
        "parts/deep.py": "class Net:\n    size = 3",
    }
    for name, text in files.items():
        Path("code", name).parent.mkdir(exist_ok=True)
        Path("code", name).write_text(text)
    shipped = cloudpickle.dumps(parsed(f"{BASE} --recipe code/random.py:recipe")[0])
    Path("code").rename("gone")
    recipe = pickle.loads(shipped)
    assert (recipe.model().size, recipe.data()) == (3, [1, 2])


FILES = {
    "typo.yaml": "stesp: 3",
    "twice.yaml": "seed: 1\nseed: 2",
    "broken.yaml": "seed: 1\nkeep: [1\n",
    "control.yaml": "seed: 1\x07",
    "list.json": "[1]",
    "value.json": json.dumps({"keep": 0}),
    "syntax.py": "x = 1\ndef (",
    "imports.py": "import not_installed_anywhere",
}


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--global-bacth 4", 2, "unknown flag --global-bacth; did you mean --global-batch?"),
        ("--glob 4", 2, "unknown flag --glob;"),
        ("--lr 1", 2, "unknown flag --lr; --help lists"),
        ("a.txt", 2, "'a.txt' belongs to no flag"),
        ("--seed", 2, "--seed: expected one argument"),
        ("--workers 4:2", 2, "--workers is 4:2, but the minimum comes first; write 2:4"),
        ("--micro-batch 0", 2, "--micro-batch is '0', but should be greater than 0"),
        ("--steps many", 2, "--steps is 'many', but should be a valid integer"),
        ("--precision fp16", 2, "should be 'fp32' or 'bf16'"),
        ("--resources 4", 2, "--resources is '4'; give KEY=VALUE"),
        ("--init-optimizer", 2, "init_optimizer has no effect without init_from"),
        ("--run s3://key:hunter2@bucket/a", 2, "--run holds a password"),
        ("--config absent.yaml", 2, "absent.yaml cannot be read: No such file"),
        ("--config typo.yaml", 2, "unknown key 'stesp' in typo.yaml; did you mean steps?"),
        ("--config twice.yaml", 2, "sets seed twice"),
        ("--config broken.yaml", 2, "broken.yaml, line 3 is not valid YAML"),
        ("--config control.yaml", 2, "is malformed: unacceptable character #x0007"),
        ("--config list.json", 2, "must map settings to values"),
        ("--config value.json", 2, "keep in value.json is 0, but should be greater than 0"),
        ("--recipe recipes.py", 2, "give file.py:name or module:name"),
        ("--recipe absent.py:recipe", 1, "there is no Python file"),
        ("--recipe absent.inner:recipe", 1, "there is no module absent;"),
        ("--recipe syntax.py:recipe", 1, "syntax.py, line 2"),
        ("--recipe imports.py:recipe", 1, "imports.py, line 1: No module named 'not_installed_anywhere'"),
        ("--recipe recipes.py:plian", 1, "has no plian; it defines showing, plain, typed"),
        ("--recipe recipes.py:number", 1, "name a Recipe, or a function"),
        ("--recipe recipes.py:forgetful", 1, "returned a NoneType"),
        ("--recipe recipes.py:untyped", 1, "needs a type to become a flag, such as size: float. If it is the job"),
        ("--recipe recipes.py:job_flag", 2, "is a training function, write job: Job"),
        ("--recipe recipes.py:job_last", 1, "must then be its first parameter"),
        ("--recipe recipes.py:job_optional", 1, "without a default"),
        ("--recipe recipes.py:job_and_recipe", 1, "declared to return a Recipe"),
        ("--recipe recipes.py:own --job a", 2, "unknown flag --job"),
        ("--recipe recipes.py:clashing", 1, "clashes with another flag"),
        ("--recipe recipes.py:needs", 2, "--size must be given"),
        ("--recipe recipes.py:typed --lr fast", 2, "--lr is 'fast', but should be a valid number"),
        ("--recipe recipes.py:typed --folder s3://bucket/a", 2, "declare the parameter as str"),
        ("--recipe elastic_fsdp.recipes:gpt --data absent", 1, "no data was found at absent"),
        ("--recipe elastic_fsdp.recipes:gpt --seq-len 0", 2, "--seq-len is '0', but should be greater"),
        ("--recipe elastic_fsdp.recipes:gpt --heads 5", 2, "not a multiple of --heads 5"),
        ("--recipe elastic_fsdp.recipes:gpt --decay-steps 5", 2, "within --warmup-steps"),
        ("--recipe gpt --decay-from 5 --decay-steps 50", 2, "--decay-from 5 is within --warmup-steps"),
        ("--recipe gpt --decay-from 50", 2, "needs --decay-steps"),
        ("--recipe gpt --data a.txt b.txt", 2, "--data has several paths; quote a glob, or name each source"),
        ("--recipe gpt --data a=x a=y", 2, "--data has one name twice"),
        ("--recipe gpt --data a=x b=y", 2, "give their shares, as in --weights a=1 b=1"),
        ("--recipe gpt --data x --weights a=1", 2, "need named sources"),
        ("--recipe gpt --data a=x b=y --weights a=1 b=-1", 2, "--weights is"),
        ("--recipe gpt --data recipes.py --token-dtype uint16", 2, "--token-dtype has no effect"),
        ("--recipe llama --data x --width 12 --heads 4", 2, "not an even multiple of --heads 4"),
        ("--epochs 2", 2, "--steps and --epochs each give the run's length"),
        ("--branch-step 2", 2, "branch_step has no effect without branch_from"),
        ("--branch-from s3://bucket/a/", 2, "branch_from is the run itself"),
    ],
)
def test_bad_input_gives_one_line(capsys, flags, status, message):
    for name, text in FILES.items():
        Path(name).write_text(text)
    assert main(shlex.split(f"{BASE} {flags}")) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert "hunter2" not in line


@pytest.mark.parametrize("spec", ["recipes.py:failing", "top.py:recipe"])
def test_an_exception_in_the_recipe_shows_the_users_frames_once(capsys, spec):
    Path("top.py").write_text("recipe = 1 / 0")
    assert main(shlex.split(f"{BASE} --recipe {spec}")) == 1
    text = capsys.readouterr().err
    assert [text.count(part) for part in ("Traceback", 'File "', "1 / 0", "ZeroDivisionError")] == [1] * 4


def test_a_run_inside_a_jobs_temporary_directory_is_refused(tmp_path, monkeypatch, capsys):
    copy = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    assert main(["--run", "runs/a", "--steps", "1"]) == 2
    assert "temporary copy" in capsys.readouterr().err


def test_the_command_refuses_a_flag_without_loading_torch_or_ray(request):
    command = [sys.executable, "-X", "importtime", "-m", "elastic_fsdp.train", "--steps", "1"]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    *imports, last = done.stderr.splitlines()
    assert (done.returncode, last) == (2, "error: --run must be given; see --help")
    assert not {"torch", "ray", "pyarrow"} & {line.split()[-1] for line in imports}


def test_defaults_give_types_to_flags_and_values_to_settings():
    line = "--run r --steps 7 --recipe recipes.py:loose --betas 0.8 0.9 --sizes 3 --rates stem=2 --global-batch 8"
    recipe, config = parsed(line)
    assert recipe.model() == {"betas": (0.8, 0.9), "sizes": [3], "rates": {"stem": 2}, "seed": 42, "global_batch": 8}
    assert (config.seed, config.global_batch) == (42, 8)


@pytest.mark.parametrize("ok", [True, False])
def test_check_needs_no_run_and_prints_its_report(ok, monkeypatch, capsys):
    def check(recipe, config):
        return CheckReport(ok, (f"{recipe.model()['steps']} steps of {config.global_batch}",))

    monkeypatch.setattr("elastic_fsdp.trainer.check", check)
    assert main(shlex.split("--check --recipe recipes.py:typed --global-batch 8")) == (0 if ok else 1)
    assert "1000 steps of 8" in capsys.readouterr().out


def test_a_script_that_only_trains_refuses_check():
    with pytest.raises(ConfigError, match="unknown flag --check;"):
        parse(shlex.split(f"{BASE} --check"))


def test_a_recipes_own_check_flag_stays_its_own():
    command = parse_command(shlex.split(f"{BASE} --recipe recipes.py:checking --check"))
    assert (command.check, command.recipe.model()) == (False, True)


@pytest.mark.parametrize("name", ["own", "annotated", "for_type_checkers", "closure"])
def test_a_training_function_gets_its_flags(name):
    Path("job.yaml").write_text(f"recipe: recipes.py:{name}\nlr: 0.5")
    trainer = ElasticTrainer(*parsed("--config job.yaml --run /a --steps 7"))
    sent = pickle.loads(cloudpickle.dumps(trainer.recipe))
    assert sent(SimpleNamespace(config=trainer.config))["lr"] == 0.5


def test_a_training_function_takes_settings_from_its_job():
    function, config = parsed(f"{BASE} --recipe recipes.py:own")
    job = SimpleNamespace(config=config.model_copy(update={"run": "/that/of/a/check"}))
    assert function(job) == {"job": job, "steps": 7, "run": "/that/of/a/check", "lr": 0.1}


@pytest.mark.parametrize("name", ["job_flag", "job_default"])
def test_a_factorys_parameter_named_job_stays_a_flag(name):
    recipe, _ = parsed(f"{BASE} --recipe recipes.py:{name} --job nightly")
    assert recipe.model() == "nightly"


def test_a_factory_may_have_its_own_class_named_job():
    Path("other.py").write_text(RECIPES.replace("Shape", "Job") + "def make(job: Job): return showing(job)")
    recipe, _ = parsed(f"""{BASE} --recipe other.py:make --job '{{"depth": 2}}'""")
    assert recipe.model().depth == 2


@pytest.mark.parametrize("flags", ["--epochs 2", "--tokens 1M --check"])
def test_a_length_in_data_is_refused_for_a_training_function(flags):
    with pytest.raises(ConfigError, match="Give steps: epochs"):
        parse_command(shlex.split(f"--run /a --recipe recipes.py:annotated {flags}"))
