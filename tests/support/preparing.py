"""`prepare` with small pieces: in this process without Ray, or as the command."""

import sys

from elastic_fsdp.prepare import job
from elastic_fsdp.prepare.worker import tokenize
from elastic_fsdp.storage import Storage

PIECE_BYTES = 4000


def in_turn(job, tasks):
    for task in tasks:
        tokenize(job, task)


def prepare(data, model, output, *, run=in_turn, piece_bytes=PIECE_BYTES, **options):
    return job.prepare(str(data), model, str(output), run=run, piece_bytes=piece_bytes, **options)


def command(data, model, output, *flags, piece_bytes=PIECE_BYTES):
    program = (
        f"import sys, elastic_fsdp.prepare.pieces as pieces; pieces.PIECE_BYTES = {piece_bytes}\n"
        "from elastic_fsdp.prepare.__main__ import main; sys.exit(main())"
    )
    return [sys.executable, "-c", program, "--data", str(data), "--model", model, "--output", str(output), *flags]


def contents(output):
    """The bytes of all files that a reader sees, by name."""
    storage = Storage(output)
    return {name: storage.get(name) for name in storage.list() if not name.startswith("_")}
