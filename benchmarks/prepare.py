"""The prepare command against the bare tokenizer on the same cores: `python -m benchmarks.prepare`.

The bare tokenizer is `encode_batch` on texts that are already in memory, with the ids dropped. The command is timed
from its start to its exit, on a local Ray; its start is what it takes for a corpus of one document. It is to reach 0.8
of the bare speed, in the same memory for both corpora. The text is that of Python's standard library, repeated.

A shared machine's speed drifts by half within minutes, so the two take turns: every few seconds the command's processes
are suspended for a round of the bare tokenizer, and its clock with them.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from statistics import harmonic_mean
from typing import NamedTuple

import psutil
from transformers import AutoTokenizer

from elastic_fsdp.prepare.pieces import PIECE_BYTES
from tests.support.cluster import ROOT, offline_ray
from tests.support.preparing import command

TARGET = 0.8
MAX_GROWTH = 1.15
DOCUMENT = 4000  # Characters.
MIB = 1 << 20
TURN = 6  # Seconds.


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int = 0  # The peak of all processes together, with shared pages counted once.
    worker_memory: int = 0


def documents():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(errors="replace") for file in files)
    return [text[start : start + DOCUMENT] for start in range(0, len(text), DOCUMENT)]


def write_corpus(path, texts, nbytes):
    """Returns the characters of text."""
    characters = 0
    with path.open("wb") as file:
        for text, line in cycle([(text, json.dumps({"text": text}).encode() + b"\n") for text in texts]):
            if characters and file.tell() + len(line) > nbytes:
                break
            file.write(line)
            characters += len(text)
    return characters


def bare(backend, texts):
    """The cost of a character."""
    began, cpu = time.perf_counter(), time.process_time()
    backend.encode_batch(texts)
    characters = sum(map(len, texts))
    return Cost((time.perf_counter() - began) / characters, (time.process_time() - cpu) / characters)


@contextmanager
def suspended(processes):
    def tell(order):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                order(process)

    tell(psutil.Process.suspend)
    try:
        yield
    finally:
        tell(psutil.Process.resume)


def measure(arguments, between_turns=None):
    cpu, memory, worker_memory = {}, 0, 0
    with offline_ray(), psutil.Popen(arguments, cwd=ROOT, stdout=subprocess.DEVNULL) as driver:
        began, sampled = time.perf_counter(), 0
        turn_ends = began + TURN
        while driver.poll() is None:
            if between_turns and (paused := time.perf_counter()) > turn_ends:
                with suspended([driver, *driver.children(recursive=True)]):
                    between_turns()
                began += time.perf_counter() - paused
                turn_ends = time.perf_counter() + TURN
            if time.perf_counter() - sampled > 1:
                sampled, total = time.perf_counter(), 0
                for process in [driver, *driver.children(recursive=True)]:
                    with suppress(psutil.Error):
                        cpu[process.pid] = sum(process.cpu_times()[:2])
                        total += (own := process.memory_full_info().pss)
                        worker_memory = max(worker_memory, own * process.name().startswith("ray::Map"))
                memory = max(memory, total)
            time.sleep(0.05)
        seconds = time.perf_counter() - began
    if driver.returncode:
        sys.exit("the command failed")
    return Cost(seconds, sum(cpu.values()), memory, worker_memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--piece-mib", type=int, default=PIECE_BYTES // MIB, help="Smaller pieces make a short run.")
    parser.add_argument("--pieces", type=int, nargs=2, default=[1, 4], help="For each core, in the two corpora.")
    flags = parser.parse_args()
    cores, texts, tokenizer = len(os.sched_getaffinity(0)), documents(), AutoTokenizer.from_pretrained(flags.model)
    with tempfile.TemporaryDirectory() as folder:
        model, corpus = f"{folder}/model", Path(folder, "corpus.jsonl")
        tokenizer.save_pretrained(model)

        def run(nbytes, between_turns=None):
            characters = write_corpus(corpus, texts, nbytes)
            arguments = command(corpus, model, f"{folder}/{nbytes}", piece_bytes=flags.piece_mib * MIB)
            return characters, measure(arguments, between_turns)

        bare(tokenizer.backend_tokenizer, texts)  # Fills its cache of words.
        _, start = run(0)
        print(f"{cores} cores, {flags.model}; the start takes {start.seconds:.1f} s and {start.memory / MIB:.0f} MiB")
        print("corpus | bare | command | ratio | without the start | the same by CPU time | peak memory | of a worker")
        costs = []
        for nbytes in (pieces * cores * flags.piece_mib * MIB for pieces in flags.pieces):
            rounds = []
            characters, cost = run(nbytes, lambda own=rounds: own.append(bare(tokenizer.backend_tokenizer, texts)))
            # The turns are equally long, so it is the speeds that are averaged.
            seconds, cpu_seconds = (characters * harmonic_mean([each[n] for each in rounds]) for n in (0, 1))
            ratio = seconds / (cost.seconds - start.seconds)
            costs.append(cost)
            print(
                f"{nbytes / MIB:.0f} MiB | {nbytes / MIB / seconds:.2f} MiB/s | {nbytes / MIB / cost.seconds:.2f} MiB/s"
                f" | {seconds / cost.seconds:.2f} | {ratio:.2f} | "
                f"{cpu_seconds / (cost.cpu_seconds - start.cpu_seconds):.2f} | {cost.memory / MIB:.0f} MiB | "
                f"{cost.worker_memory / MIB:.0f} MiB",
                flush=True,
            )
    sys.exit(ratio < TARGET or costs[1].memory > MAX_GROWTH * costs[0].memory)


if __name__ == "__main__":
    main()
