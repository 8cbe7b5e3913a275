"""docs/reference.md is written from the code. `python -m tests.test_reference` rewrites it."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import re
import textwrap
from pathlib import Path

from elastic_fsdp import Config, Job, Step, cli, errors

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
PUBLIC = ["elastic_fsdp", *(f"elastic_fsdp.{name}" for name in ("checkpoint", "data", "observe", "recipes"))]
INTERNAL = [
    f"elastic_fsdp.{name}"
    for name in ("check", "checkpoint.conversion", "checkpoint.export", "checkpoint.importers", "flags", "storage")
]
GENERATED = "<!-- What follows is written from the code, by `python -m tests.test_reference`. -->\n"
GIVEN = (Job, Step)  # Only the engine builds these, so their constructors are not public.
# Config's own names for its constrained types.
ALIASES = {"PositiveInt": "int", "NonNegativeInt": "int", "_Positive": "float", "_Amount": "float"}


def syntax(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def table(heading, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [heading, *rows]]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def attributes(cls):
    """Each annotated attribute's name, its type as written, and the docstring below it."""
    for node, after in itertools.pairwise([*syntax(cls).body, None]):
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            text = after.value.value if isinstance(after, ast.Expr) else ""
            yield node.target.id, plain(ast.unparse(node.annotation)), " ".join(text.split())


def properties(cls):
    for name, each in vars(cls).items():
        if isinstance(each, property) and not name.startswith("_"):
            yield name, ast.unparse(syntax(each.fget).returns), " ".join(each.__doc__.split())


def plain(annotation):
    annotation = re.sub(r"Annotated\[(\w+), Field\(.*?\)\]", r"\1", annotation)
    return re.sub(r"\w+", lambda word: ALIASES.get(word[0], word[0]), annotation)


def signature(function, name):
    declared = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in declared.parameters.values() if each.name != "self"]
    node = syntax(inspect.unwrap(function))
    returns = "" if node.name == "__init__" else f" -> {ast.unparse(node.returns)}"
    line = textwrap.fill(f"{name}{inspect.Signature(bare)}{returns}", 110, subsequent_indent="    ")
    return f"```text\n{line}\n```"


def prose(thing):
    text, _, arguments = (inspect.getdoc(thing) if thing.__doc__ else "").partition("\n\nArgs:\n")
    rows = [(f"`{name}`", " ".join(rest.split())) for name, rest in re.findall(r"(\w+): ((?:.|\n {8})*)", arguments)]
    return [text, table(("Argument", "Meaning"), rows)] if rows else [text]


def describe(name, thing):
    yield f"### `{name}`"
    if thing is Config:
        yield "The [settings](#settings), as keyword arguments. It is frozen, and refuses unknown names."
    elif dataclasses.is_dataclass(thing):
        yield ast.get_docstring(syntax(thing))
        defaults = {field.name: field.default for field in dataclasses.fields(thing)}
        rows = [
            (f"`{field}`" + " (optional)" * (defaults[field] is None), f"`{kind}`", text)
            for field, kind, text in attributes(thing)
        ]
        yield table(("Field", "Type", "Meaning"), rows)
    elif inspect.isclass(thing):
        if thing not in GIVEN:
            yield signature(thing.__init__, name)
        yield from prose(thing)
        if thing in GIVEN:
            rows = [*attributes(thing), *properties(thing)]
            yield table(("Attribute", "Type", "Meaning"), [(f"`{key}`", f"`{kind}`", text) for key, kind, text in rows])
        # Other classes' methods implement the interfaces of torch.
        for method, function in vars(thing).items() if thing.__bases__ == (object,) else ():
            if inspect.isfunction(function) and not method.startswith("_"):
                yield signature(function, f"{name}.{method}")
                yield from prose(function)
    else:
        yield signature(thing, name)
        yield from prose(thing)


def settings():
    for name, kind, text in attributes(Config):
        field = Config.model_fields[name]
        yield f"`{name}`", f"`{kind}`", "required" if field.is_required() else f"`{field.default!r}`", text


def commands():
    [subcommands] = cli._parser()._subparsers._group_actions
    for name, parser in subcommands.choices.items():
        usage = " ".join(parser.format_usage().partition("[-h]")[2].split())
        yield f"`{name} {usage}`", " ".join(parser.description.split())


def error_types():
    for name, kind in vars(errors).items():
        if inspect.isclass(kind) and issubclass(kind, errors.ElasticError):
            bases = ", ".join(f"`{base.__name__}`" for base in kind.__bases__)
            yield f"`{name}`", bases, str(kind.exit_status), " ".join(kind.__doc__.split())


def render():
    parts = ["## Settings", table(("Setting", "Type", "Default", "Meaning"), settings())]
    parts += ["## Tools", table(("`elastic-fsdp ...`", "What it does"), commands())]
    for module in map(importlib.import_module, PUBLIC):
        parts.append(f"## `{module.__name__}`")
        top = importlib.import_module(PUBLIC[0])
        again = [name for name in module.__all__ if module is not top and name in top.__all__]
        parts += [f"It also has [`{name}`](#{name.lower()})." for name in again]
        for name in module.__all__:
            parts += () if name in again else describe(name, getattr(module, name))
    parts += ["## Errors", "In `elastic_fsdp.errors`. The status is the one with which the commands exit."]
    parts.append(table(("Type", "Is a", "Status", "Meaning"), error_types()))
    return PAGE.read_text().partition(GENERATED)[0] + GENERATED + "\n" + "\n\n".join(filter(None, parts)) + "\n"


def test_the_page_is_in_step_with_the_code():
    assert PAGE.read_text() == render(), "run `python -m tests.test_reference`, and review the change"


def test_every_setting_is_listed_and_explained():
    assert [name for name, _, text in attributes(Config) if text] == list(Config.model_fields)


def test_every_package_with_exports_is_public_or_known_to_be_internal():
    files = [path for path in (ROOT / "elastic_fsdp").rglob("__init__.py") if "__all__" in path.read_text()]
    assert {".".join(path.parent.relative_to(ROOT).parts) for path in files} == {*PUBLIC, *INTERNAL}


if __name__ == "__main__":
    PAGE.write_text(render())
