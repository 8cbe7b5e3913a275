"""Carrying what a program has set up in fsspec to a process that writes for it, and never runs its code."""

import pickle
import sys

from elastic_fsdp.errors import ConfigError


def is_plain_s3(uri: str) -> bool:
    """Whether our own client may serve `uri`. Settings made for s3fs, such as encryption, must not be bypassed."""
    import fsspec.config

    return uri.startswith("s3://") and not fsspec.config.conf.get("s3")


def describe_filesystem(uri: str) -> bytes | None:
    """The classes and settings behind `uri`, pickled, or None where it does not go through fsspec."""
    if "://" not in uri or "fsspec" not in sys.modules or is_plain_s3(uri):
        return None
    import fsspec.config

    protocols = {link.partition("://")[0] for link in uri.split("::")}
    classes = {name: kind for name, kind in fsspec.registry.items() if name in protocols}
    for kind in classes.values():
        if kind.__module__ == "__main__" or getattr(sys.modules.get(kind.__module__), kind.__name__, None) is not kind:
            raise ConfigError(
                f"the file system {kind.__name__} cannot be sent to the nodes; define it at the top of a module that "
                "your code imports"
            )
    return pickle.dumps((classes, {name: value for name, value in fsspec.config.conf.items() if name in protocols}))


def adopt_filesystem(pickled: bytes) -> None:
    import fsspec.config

    classes, settings = pickle.loads(pickled)
    for name, kind in classes.items():
        fsspec.register_implementation(name, kind, clobber=True)
    fsspec.config.conf.update(settings)
