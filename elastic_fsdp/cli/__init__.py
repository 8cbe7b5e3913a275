"""`elastic-fsdp`: tools that need only a run's storage.

A command is a function in `commands`, or in `running` if it addresses a running job, and an entry in `_parser`.
What needs NumPy or torch is imported inside the command, so that the others start quickly.
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from elastic_fsdp.cli import commands, running
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.storage import redact
from elastic_fsdp.text import error_text, step_or_directory


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        status = command(**arguments) or 0
        sys.stdout.flush()
        return status
    except ElasticError as error:
        print(error_text(redact(str(error))), file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `ls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="elastic-fsdp", description="Tools for a run. They need only its storage.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[..., int | None], *, has_json: bool = False) -> Callable[..., Any]:
        sub = subparsers.add_parser(
            function.__name__, help=function.__doc__, description=function.__doc__, allow_abbrev=False
        )
        sub.set_defaults(command=function)
        sub.add_argument("run", metavar="RUN", help="the run's directory, or a URL such as s3://bucket/runs/a")
        if has_json:
            sub.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        return sub.add_argument

    step: dict[str, Any] = {"type": step_or_directory, "metavar": "STEP"}
    which = "a step, or a directory as ls shows it"
    command(commands.status, has_json=True)
    add = command(commands.report)
    add("--output", metavar="FILE", required=True, help="the HTML file to write or replace")
    command(commands.ls, has_json=True)
    wait: dict[str, Any] = {"type": float, "metavar": "SECONDS"}
    add = command(running.stop)
    add("--wait", **wait, help="wait this long at most for the job to end")
    add = command(running.save)
    add("--wait", **wait, help="wait this long at most for a new checkpoint")
    add = command(running.scale)
    add("workers", metavar="MIN:MAX", help="the new bounds, or one number")
    add = command(running.profile)
    add("--steps", type=int, default=3, metavar="N", help="how many steps to trace; by default 3")
    add("--rank", type=int, default=0, metavar="R", help="which worker to trace; by default 0")
    add("--wait", **wait, help="wait this long at most for the trace, and print its location")
    add = command(commands.rewind)
    add("--step", **step, required=True, help=which)
    add("--force", action="store_true", help="go ahead although a job may be running")
    add = command(commands.verify, has_json=True)
    add("--step", **step, help=f"check only this checkpoint: {which}")
    add = command(commands.gc, has_json=True)
    add("--dry-run", action="store_true", help="only say what would be deleted")
    add("--force", action="store_true", help="also delete attempts that a running job may be writing")
    add("--remove", **step, action="append", default=[], help=f"also delete this checkpoint: {which}")
    command(commands.repair)
    add = command(commands.export)
    add("out", metavar="OUT", help="a new folder, or a new file that ends in .safetensors or .pt; local or a URL")
    add("--step", **step, help=f"{which}; by default the latest")
    dtypes = [*commands.DTYPES.values(), *commands.DTYPES, "original"]
    add("--dtype", choices=dtypes, help="convert floating-point weights; original gives each the dtype that it came in")
    add("--optimizer", action="store_true", help="put the optimizer state into a .pt file too")
    add("--adapter", action="store_true", help="write a peft adapter alone, instead of merging it")
    add("--tokenizer", metavar="NAME", help="a folder, URL or Hub name; by default where the model came from")
    add("--model", metavar="NAME", help="write only this one of the run's models, or this module of its model")
    add("--raw", action="store_true", help="write the trained weights, and not the run's average of them")
    return parser
