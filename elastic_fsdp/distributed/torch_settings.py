"""Carries what the user's program has set for all of torch, such as TF32, to the processes that train for it."""

import functools
import importlib
import sys
from contextlib import suppress
from typing import Any

# By getter: the setter, and torch's default.
_FUNCTIONS: dict[str, tuple[str, Any]] = {
    "get_default_dtype": ("set_default_dtype", "torch.float32"),
    "get_float32_matmul_precision": ("set_float32_matmul_precision", "highest"),
    "get_deterministic_debug_mode": ("set_deterministic_debug_mode", 0),
    "is_anomaly_enabled": ("set_anomaly_enabled", False),
    **{
        f"backends.cuda.{kernel}_sdp_enabled": (f"backends.cuda.enable_{kernel}_sdp", True)
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
# With torch's defaults. `fp32_precision` is the newer form of the settings for TF32, and overrides them.
_ATTRIBUTES: dict[str, Any] = {
    "backends.cudnn.enabled": True,
    "backends.cudnn.allow_tf32": True,
    "backends.cudnn.benchmark": False,
    "backends.cudnn.deterministic": False,
    "backends.mkldnn.enabled": True,
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "backends.fp32_precision": "none",
    "backends.cuda.matmul.fp32_precision": "none",
    "backends.cudnn.conv.fp32_precision": "tf32",
    "backends.cudnn.rnn.fp32_precision": "tf32",
}


def changed_settings() -> dict[str, Any]:
    """The settings of this process that are not torch's defaults. It does not import torch."""
    changed: dict[str, Any] = {}
    if "torch" not in sys.modules:
        return changed
    defaults = {name: default for name, (_, default) in _FUNCTIONS.items()} | _ATTRIBUTES
    for name, default in defaults.items():
        with suppress(RuntimeError):  # torch refuses to read an older form once the newer one has been set.
            value = _find(name)() if name in _FUNCTIONS else _find(name)
            if str(value) != str(default):
                changed[name] = value
    return changed


def apply_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name in _FUNCTIONS:
            _find(_FUNCTIONS[name][0])(value)
        else:
            owner, _, attribute = name.rpartition(".")
            setattr(_find(owner), attribute, value)


def _find(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), importlib.import_module("torch"))
