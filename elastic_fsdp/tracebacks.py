"""Tracebacks that begin at the user's code."""

import contextlib
import importlib.util
import itertools
import os
import traceback

from elastic_fsdp.storage import redact


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Return the frames from the user's first one on. Empty if the user's code was not running."""
    plumbing = (folder_of("importlib"), contextlib.__file__, "<frozen ")
    callers = (folder_of("elastic_fsdp"), folder_of("torch"))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(plumbing)]
    return list(itertools.dropwhile(lambda frame: frame.filename.startswith(callers), frames))


def user_traceback(error: BaseException) -> str:
    """Format `error` with the user's frames, or with all frames where it has none. Credentials are removed."""
    report = traceback.TracebackException.from_exception(error)
    report.stack = traceback.StackSummary.from_list(user_frames(error) or report.stack)
    return redact("".join(report.format()).rstrip())


def folder_of(package: str) -> str:
    # Found without an import, since parsing flags must not load torch.
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return os.path.dirname(spec.origin) + os.sep
