import sqlite3
import subprocess
from contextlib import closing
from itertools import repeat

import pytest
import torch
from botocore.exceptions import ClientError

from elastic_fsdp.cluster.worker.failure_report import describe_exception
from elastic_fsdp.data.prefetch import Prefetcher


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


@pytest.mark.parametrize(("cause", "may_pass"), [(OSError(5, "Input/output error"), True), (KeyError("a"), False)])
def test_the_cause_of_an_error_in_a_prefetch_process_counts_too(cause, may_pass):
    def fetch(task):
        raise ValueError("cannot read the sample") from cause

    with closing(Prefetcher(fetch, 1)) as prefetcher, pytest.raises(ValueError) as raised:
        next(prefetcher.map(repeat((0, None))))
    report = describe_exception(raised.value)
    assert (report.signature == "") == may_pass
    assert report.traceback.count(f"{type(cause).__name__}: ") == 1
