"""The commands that list, check and change a run's checkpoints and log."""

import argparse
import dataclasses
import json
import shlex
import signal
import sys
import time

from elastic_fsdp.checkpoint.run.gc import collect, find_garbage
from elastic_fsdp.checkpoint.run.locate import find_commit, open_run, open_storage
from elastic_fsdp.checkpoint.run.retention import why_kept
from elastic_fsdp.cli.common import open_log, say
from elastic_fsdp.errors import CheckpointError, ElasticError
from elastic_fsdp.observe.event_reader import last_claim
from elastic_fsdp.observe.event_writer import json_safe
from elastic_fsdp.text import duration, size

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def ls(arguments: argparse.Namespace) -> None:
    """List the run's checkpoints, and why each is kept."""
    log = open_log(arguments.run)
    reasons = why_kept(log.state)
    rows = [
        {
            "step": entry.commit.step,
            "time": entry.commit.time,
            "bytes": entry.commit.nbytes,
            "world_size": entry.commit.world_size,
            "metrics": json_safe(entry.commit.metrics),
            "status": entry.status,
            "kept": reasons[entry.commit.directory],
            "uri": f"{log.storage.uri}/{entry.commit.directory}",
        }
        for entry in log.state.entries.values()
    ]
    if arguments.json:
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
        numbers = (str(commit.step), age, size(commit.nbytes), str(commit.world_size))
        table.append((*numbers, " ".join(shown) or "-", ", ".join(reasons[commit.directory]), commit.directory))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def stop(arguments: argparse.Namespace) -> None:
    """Ask the running job to save at its next step and exit. A job that starts later is not affected."""
    log = open_log(arguments.run)
    asked = log.request_stop()
    driver = log.state.driver
    if not asked or driver is None:
        say(f"no job is running in {log.storage.uri}" + (f" (the last one: {driver.outcome})" if driver else ""))
        return
    say(f"asked the job on {driver.host} to save and stop")
    if arguments.wait is None:
        return
    deadline = time.monotonic() + arguments.wait
    while log.state.driven and log.state.driver and log.state.driver.id == driver.id:
        if time.monotonic() > deadline:
            raise ElasticError(f"the job has not stopped after {arguments.wait:g} s; it is still saving, or it is dead")
        time.sleep(0.5)
        log.check()
    if log.state.driver is None or log.state.driver.id != driver.id:
        raise ElasticError("another job has taken over the run meanwhile; run this command again to stop that one")
    latest = f"the latest checkpoint is at step {log.latest.step}" if log.latest else "there is no checkpoint"
    say(f"the job has ended ({log.state.driver.outcome}); {latest}")


def rewind(arguments: argparse.Namespace) -> None:
    """Make the next start resume from another checkpoint. Later ones are set aside, not deleted."""
    from elastic_fsdp.checkpoint.run.verify import find_damage

    log = open_log(arguments.run)
    commit = find_commit(log, arguments.step)
    if log.state.driven and not arguments.force:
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


def verify(arguments: argparse.Namespace) -> int:
    """Check every checksum of the log and the checkpoints. Changes nothing, and exits with 1 on damage."""
    from elastic_fsdp.checkpoint.run.verify import verify_run

    findings = []
    for finding in verify_run(open_storage(arguments.run), arguments.step):
        findings.append(finding)
        if not arguments.json:
            say(f"{finding.name}: " + (f"DAMAGED: {finding.fault}" if finding.fault else "ok"))
    if arguments.json:
        print(json.dumps({"findings": [dataclasses.asdict(finding) for finding in findings]}, indent=2))
    return int(any(finding.fault for finding in findings))


def gc(arguments: argparse.Namespace) -> None:
    """Delete uncommitted attempts and abandoned uploads. Safe beside a running job."""
    log = open_log(arguments.run)
    garbage = find_garbage(log, force=arguments.force, remove=arguments.remove)
    gone = list(garbage.directories) if arguments.dry_run else collect(log, garbage)
    if arguments.json:
        removed = {directory: garbage.directories[directory] for directory in gone}
        uploads = [upload.name for upload in garbage.uploads]
        report = {"dry_run": arguments.dry_run, "removed": removed, "uploads": uploads, "spared": garbage.spared}
        print(json.dumps(report, indent=2))
        return
    verb = "would remove" if arguments.dry_run else "removed"
    for directory in gone:
        say(f"{verb} {directory} ({size(garbage.directories[directory])})")
    for upload in garbage.uploads:
        say(f"{verb} the unfinished upload of {upload.name}")
    for directory in garbage.spared:
        say(f"left {directory}, which a running job may be writing; if the job is dead, add --force")
    if not (gone or garbage.uploads or garbage.spared):
        say("nothing to remove")


def repair(arguments: argparse.Namespace) -> None:
    """Rebuild a damaged log from what is left of it and from the checkpoints. Deletes nothing."""
    from elastic_fsdp.checkpoint.run.repair import repair as repair_log

    storage = open_storage(arguments.run)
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


def export(arguments: argparse.Namespace) -> None:
    """Write a checkpoint's weights as a Hugging Face folder, safetensors or a torch.save file."""
    import torch

    from elastic_fsdp.checkpoint.export.weights import export as export_weights

    # Ending through an exception removes the half-written files.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        done = export_weights(
            arguments.run,
            arguments.out,
            step=arguments.step,
            dtype=getattr(torch, DTYPES.get(arguments.dtype, arguments.dtype)) if arguments.dtype else None,
            optimizer=arguments.optimizer,
            adapter=arguments.adapter,
            tokenizer=arguments.tokenizer,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    for notice in done.notices:
        say(f"note: {notice}")
    say(f"exported step {done.step} to {done.path}")
