"""Pickles the user's code for other processes."""

import importlib
import io
import marshal
import sys
from types import CodeType, ModuleType
from typing import Any


def pickle_code(value: object, cloud_pickler: Any) -> bytes:
    """Pickle with the `Pickler` of cloudpickle, or of Ray's copy, which knows what users have registered with Ray."""

    class Pickler(cloud_pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, CodeType):  # cloudpickle would drop the file's name, which tracebacks need.
                return marshal.loads, (marshal.dumps(obj),)
            if _is_module_of_its_own_class(obj):  # cloudpickle would fail, for any function that names it.
                return importlib.import_module, (obj.__name__,)
            return super().reducer_override(obj)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _is_module_of_its_own_class(obj: Any) -> bool:
    """Such as `torch.backends.cudnn`."""
    return issubclass(type(obj), ModuleType) and type(obj) is not ModuleType and sys.modules.get(obj.__name__) is obj
