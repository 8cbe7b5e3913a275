"""The commands of `elastic-fsdp`. Their parameters are their flags, and their docstrings their help."""

import dataclasses
import json
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Any

from elastic_fsdp.checkpoint.run.gc import collect, find_garbage
from elastic_fsdp.checkpoint.run.locate import find_commit, open_run, open_storage
from elastic_fsdp.checkpoint.run.retention import why_kept
from elastic_fsdp.cli.common import open_log, read_status, say
from elastic_fsdp.errors import CheckpointError, ConfigError
from elastic_fsdp.observe.event_reader import last_claim, read_history
from elastic_fsdp.observe.event_writer import json_safe
from elastic_fsdp.observe.report.page import render
from elastic_fsdp.observe.report.timeline import SPANS
from elastic_fsdp.observe.status import Status
from elastic_fsdp.text import duration, listing, size

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def status(run: str, as_json: bool) -> None:
    """Say whether the run is running, waiting, finished or dead, how far it is, and where its time went."""
    found = read_status(open_log(run))
    if as_json:
        print(json.dumps(json_safe(found.as_json()), indent=2))
        return
    for line in found.lines():
        say(line)


def report(run: str, output: str) -> None:
    """Write one HTML page with the run's curves, interruptions and goodput. It works offline."""
    path = Path(os.path.expanduser(output))
    if "://" in output or os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ConfigError(f"--output is {output!r}; give a file in an existing directory, such as report.html")
    log = open_log(run)
    now = time.time()
    history = read_history(log.storage, SPANS)
    page = render(Status(log, history.summaries, now), history, log.storage)
    try:
        path.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; give another --output") from None
    for name in history.damaged:
        say(f"note: {name} is damaged; the report has what could be read of it")
    say(f"wrote {path}")


def ls(run: str, as_json: bool) -> None:
    """List the run's checkpoints, and why each is kept."""
    log = open_log(run)
    reasons = why_kept(log.state)
    rows = [
        {
            "step": entry.commit.step,
            "time": entry.commit.time,
            "bytes": entry.commit.nbytes,
            "frozen": entry.commit.frozen and f"{log.storage.uri}/{entry.commit.frozen.directory}",
            "frozen_bytes": entry.commit.frozen.nbytes if entry.commit.frozen else 0,
            "world_size": entry.commit.world_size,
            "metrics": json_safe(entry.commit.metrics),
            "status": entry.status,
            "ended_early": entry.commit.ended_early,
            "kept": reasons[entry.commit.directory],
            "uri": f"{log.storage.uri}/{entry.commit.directory}",
        }
        for entry in log.state.entries.values()
    ]
    if as_json:
        print(json.dumps({"run": log.storage.uri, "checkpoints": rows}, indent=2))
        return
    if not rows:
        say("no checkpoint yet")
        return
    table = [("STEP", "AGE", "SIZE", "WORKERS", "METRICS", "KEPT", "DIRECTORY")]
    for entry in log.state.entries.values():
        commit = entry.commit
        shown = [f"{name}={value:.5g}" for name, value in commit.metrics.items() if name not in ("lr", "grad_norm")]
        age = duration(max(0.0, time.time() - commit.time))
        step = f"{commit.step} (ended early)" if commit.ended_early else str(commit.step)
        numbers = (step, age, size(commit.nbytes), str(commit.world_size))
        table.append((*numbers, " ".join(shown) or "-", ", ".join(reasons[commit.directory]), commit.directory))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for directory, frozen in log.state.frozen.items():
        steps = [str(entry.commit.step) for entry in log.state.entries.values() if entry.commit.frozen == frozen]
        say(f"and {size(frozen.nbytes)} of frozen weights in {directory}, for step {listing(steps)}")


def rewind(run: str, step: int | str, force: bool) -> None:
    """Make the next start resume from another checkpoint. Later ones are set aside, not deleted."""
    from elastic_fsdp.checkpoint.run.damage import find_damage

    log = open_log(run)
    commit = find_commit(log, step)
    if log.state.driven and not force:
        raise CheckpointError(
            f"a job is running in {log.storage.uri}, or was killed there; end it with `elastic-fsdp stop "
            f"{shlex.quote(log.storage.uri)}`, or add --force, which makes it exit without saving"
        )
    if fault := find_damage(log.storage.child(commit.directory), commit.checksum, every_byte=commit in log.damaged):
        raise CheckpointError(f"step {commit.step} is damaged: {fault}; choose another step")
    later = log.rewind(commit)
    say(f"the next start resumes from step {commit.step}")
    if later:
        steps = ", ".join(str(other.step) for other in later)
        say(f"set aside, and kept until `gc --remove`: step {steps}; to undo, rewind to --step {later[-1].step}")


def verify(run: str, as_json: bool, step: int | str | None) -> int:
    """Check every checksum of the log and the checkpoints. Changes nothing, and exits with 1 on damage."""
    from elastic_fsdp.checkpoint.run.verify import verify_run

    findings = []
    for finding in verify_run(open_storage(run), step):
        findings.append(finding)
        if not as_json:
            say(f"{finding.name}: " + (f"DAMAGED: {finding.fault}" if finding.fault else "ok"))
    if as_json:
        print(json.dumps({"findings": [dataclasses.asdict(finding) for finding in findings]}, indent=2))
    return int(any(finding.fault for finding in findings))


def gc(run: str, as_json: bool, dry_run: bool, force: bool, remove: list[int | str]) -> None:
    """Delete uncommitted attempts and abandoned uploads. Safe beside a running job."""
    log = open_log(run)
    garbage = find_garbage(log, force=force, remove=remove)
    gone = list(garbage.directories) if dry_run else collect(log, garbage)
    if as_json:
        removed = {directory: garbage.directories[directory] for directory in gone}
        uploads = [upload.name for upload in garbage.uploads]
        report = {"dry_run": dry_run, "removed": removed, "uploads": uploads, "spared": garbage.spared}
        print(json.dumps(report, indent=2))
        return
    verb = "would remove" if dry_run else "removed"
    for directory in gone:
        say(f"{verb} {directory} ({size(garbage.directories[directory])})")
    for upload in garbage.uploads:
        say(f"{verb} the unfinished upload of {upload.name}")
    for directory in garbage.spared:
        say(f"left {directory}, which a running job may be writing; if the job is dead, add --force")
    if not (gone or garbage.uploads or garbage.spared):
        say("nothing to remove")


def repair(run: str) -> None:
    """Rebuild a damaged log from what is left of it and from the checkpoints. Deletes nothing."""
    from elastic_fsdp.checkpoint.run.repair import repair as repair_log

    storage = open_storage(run)
    repaired = repair_log(storage, known_length=last_claim(storage))
    latest = open_run(storage).latest
    if not repaired.faults:
        say("the log is whole; nothing was changed")
        return
    for fault in repaired.faults:
        say(f"found: {fault}")
    for entry in repaired.recovered:
        damage = f", as damaged: {entry.reason}" if entry.status == "damaged" else ""
        say(f"recovered step {entry.commit.step} from {entry.commit.directory}{damage}")
    for directory in repaired.left_out:
        say(f"left out {directory}, which has no readable manifest; gc will delete it")
    say("repaired, with nothing lost" if repaired.exact else "repaired; check the result with `elastic-fsdp ls`")
    say(f"the next start resumes from step {latest.step}" if latest else "the run has no usable checkpoint")


def export(
    run: str,
    out: str,
    step: int | str | None,
    dtype: str | None,
    optimizer: bool,
    adapter: bool,
    tokenizer: str | None,
    model: str | None,
    raw: bool,
) -> None:
    """Write a checkpoint's weights as a Hugging Face folder, safetensors or a torch.save file."""
    import torch

    from elastic_fsdp.checkpoint.export.weights import export as export_weights

    wanted: Any = dtype if dtype in (None, "original") else getattr(torch, DTYPES.get(str(dtype), str(dtype)))
    # Ending through an exception removes the half-written files.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        done = export_weights(
            run,
            out,
            step=step,
            dtype=wanted,
            optimizer=optimizer,
            adapter=adapter,
            tokenizer=tokenizer,
            model=model,
            raw=raw,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    for notice in done.notices:
        say(f"note: {notice}")
    say(f"exported step {done.step} to {done.path}")
