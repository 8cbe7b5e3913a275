import sqlite3
import subprocess

import pytest
import torch
from botocore.exceptions import ClientError

from elastic_fsdp.cluster.worker.failure_report import describe_exception


def signature(error, cause=None):
    try:
        raise error from cause
    except Exception as caught:
        return describe_exception(caught).signature


def test_only_the_same_error_from_the_same_line_has_the_same_signature():
    assert signature(KeyError("a")) == signature(KeyError("a")) != ""
    assert signature(KeyError("a")) != signature(KeyError("b"))
    with pytest.raises(KeyError) as elsewhere:
        {}["a"]
    assert describe_exception(elsewhere.value).signature != signature(KeyError("a"))


@pytest.mark.parametrize(
    "error",
    [
        OSError(5, "Input/output error"),
        MemoryError(),
        torch.OutOfMemoryError("no room"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        ClientError({"Error": {"Code": "SlowDown"}}, "GetObject"),
        type("Throttled", (ClientError,), {})({}, "GetObject"),
        subprocess.CalledProcessError(1, "aws s3 cp"),
        sqlite3.OperationalError("database is locked"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_that_may_pass_has_no_signature_even_behind_another(error):
    assert signature(error) == signature(ValueError("cannot read the sample"), error) == ""
