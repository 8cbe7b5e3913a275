"""Turning a worker's exception into a report for the driver."""

import os
import re
import traceback

import torch.distributed as dist

from elastic_fsdp.cluster.messages import Failed
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.storage import redact

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
# gloo raises a plain RuntimeError when a peer has gone.
_LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset) by peer|NCCL (error|communicator was aborted)")


def describe_exception(error: BaseException) -> Failed:
    summary = redact(f"{type(error).__name__}: {error}".strip().partition("\n")[0])
    lost_peer = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)))
    ours = type(error)(redact(str(error))) if type(error).__module__ == ElasticError.__module__ else None
    if isinstance(ours, ElasticError) and isinstance(error, ElasticError):
        ours.retryable = error.retryable
        return Failed("exception", summary, user_traceback(error), ours)
    return Failed("collective" if lost_peer else "exception", summary, user_traceback(error))


def user_traceback(error: BaseException) -> str:
    """The traceback from where the user's code begins, or all of it where there is none of that."""
    report = traceback.TracebackException.from_exception(error)
    framework = (_PACKAGE, os.path.dirname(os.path.dirname(dist.__file__)) + os.sep, "<frozen ")
    start = next((i for i, frame in enumerate(report.stack) if not frame.filename.startswith(framework)), 0)
    del report.stack[:start]
    return redact("".join(report.format()).rstrip())
