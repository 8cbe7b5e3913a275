"""Where modules lie, and which of them are the job's own."""

import functools
import glob
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

PACKAGE_FOLDER = Path(os.path.abspath(__file__)).parents[2]
# These go by their versions, also where they are installed from a checkout.
_FRAMEWORKS = ("elastic_fsdp", "torch", "ray")
# Hugging Face and torch write these when they need them.
_GENERATED = ("transformers_modules", "datasets_modules", "diffusers_modules", "_remote_module_")
_STANDARD_LIBRARY = tuple(
    os.path.join(resolve(sysconfig.get_path(name)), "")
    for name in ("stdlib", "platstdlib")
    for resolve in (os.path.abspath, os.path.realpath)
)


def may_be_own(name: str) -> bool:
    top = name.partition(".")[0]
    return top not in _FRAMEWORKS and not top.startswith(_GENERATED)


def is_own(name: str, path: str) -> bool:
    """Whether the module `name`, whose file or folder is `path`, is neither installed nor generated."""
    return may_be_own(name) and is_own_root(root_of(name, path))


@functools.cache
def is_own_root(folder: str) -> bool:
    """Whether `folder`, from which top-level modules are imported, holds no installed libraries."""
    if {"site-packages", "dist-packages"} & set(folder.split(os.sep)):
        return False
    if os.path.join(folder, "").startswith(_STANDARD_LIBRARY):
        return False
    return not glob.glob("*.dist-info", root_dir=folder)  # As `pip install --target` leaves them.


def root_of(name: str, path: str) -> str:
    """The folder that holds the top-level package of the module `name`."""
    path = os.path.abspath(path)
    folder = os.path.dirname(os.path.dirname(path) if is_package_file(path) else path)
    for parent in reversed(name.split(".")[:-1]):
        if os.path.basename(folder) == parent:
            folder = os.path.dirname(folder)
    return folder


def is_package_file(path: str) -> bool:
    return os.path.basename(path).startswith("__init__.")


def file_of(spec: ModuleSpec | None) -> str | None:
    return os.path.abspath(spec.origin) if spec and spec.has_location and spec.origin else None


def attribute(module: object, name: str) -> object:
    """Read an attribute without waking a module that loads lazily."""
    return inspect.getattr_static(module, name, None)


def spec_of(module: object) -> ModuleSpec | None:
    spec = attribute(module, "__spec__")
    return spec if isinstance(spec, ModuleSpec) else None


def ask_finders(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What an import would find, with nothing imported."""
    for finder in list(sys.meta_path):
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec
    return None


def digest(path: str) -> str | None:
    """None for a file that cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
