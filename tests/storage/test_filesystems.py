import os
import subprocess
import sys

import fsspec
import fsspec.config
import pytest
from fsspec.implementations.local import LocalFileSystem

from elastic_fsdp.errors import ConfigError
from elastic_fsdp.storage.filesystems import describe_filesystem

WRITE = """
import sys
from elastic_fsdp.storage import Storage
from elastic_fsdp.storage.filesystems import adopt_filesystem

adopt_filesystem(sys.stdin.buffer.read())
Storage(sys.argv[1]).put("shard", [b"bytes"])
"""


class Stamping(LocalFileSystem):
    protocol = "stamping"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("stamping://")

    def pipe_file(self, path, value, **_):
        with open(path, "wb") as file:
            file.write(self.storage_options["stamp"].encode() + value)


def test_a_file_system_that_the_program_has_set_up_works_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    fsspec.register_implementation("stamping", Stamping, clobber=True)
    monkeypatch.setitem(fsspec.config.conf, "stamping", {"stamp": "stamped "})
    uri = f"stamping://{tmp_path}"
    subprocess.run([sys.executable, "-c", WRITE, uri], input=describe_filesystem(uri), check=True)
    assert (tmp_path / "shard").read_bytes() == b"stamped bytes"


def test_a_directory_and_plain_s3_need_nothing():
    assert describe_filesystem("/runs/a") is describe_filesystem("s3://bucket/runs/a") is None


def test_one_that_no_node_could_import_is_refused():
    fsspec.register_implementation("nameless", type("Nameless", (Stamping,), {}), clobber=True)
    with pytest.raises(ConfigError, match="Nameless cannot be sent"):
        describe_filesystem("nameless://runs/a")
