"""Turning a worker's exception into a report for the driver."""

import re

import torch.distributed as dist

from elastic_fsdp.cluster.messages import Failed
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.storage import redact
from elastic_fsdp.tracebacks import user_traceback

# gloo raises a plain RuntimeError when a peer has gone.
_LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset) by peer|NCCL (error|communicator was aborted)")


def describe_exception(error: BaseException) -> Failed:
    summary = redact(f"{type(error).__name__}: {error}".strip().partition("\n")[0])
    # The driver could not unpickle a user's own subclass.
    if isinstance(error, ElasticError) and type(error).__module__ == ElasticError.__module__:
        redacted = type(error)(redact(str(error)))
        redacted.retryable = error.retryable
        return Failed("exception", summary, user_traceback(error), redacted)
    lost_peer = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)))
    return Failed("collective" if lost_peer else "exception", summary, user_traceback(error))
