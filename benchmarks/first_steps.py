"""How long the train command takes for three steps of a toy, on Ray and in-process: `python -m benchmarks.first_steps`.

Each time is that of a whole process, from its start to its exit. In-process is to take at most a third of the other.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from tests.support.cluster import ROOT, offline_ray

TOY = "--steps 3 --device cpu --layers 1 --width 32 --seq-len 32"
TARGET = 1 / 3


def seconds(*flags):
    with tempfile.TemporaryDirectory() as run, offline_ray():
        command = [sys.executable, "-m", "elastic_fsdp.train", "--run", run, *TOY.split(), *flags]
        began = time.perf_counter()
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    seconds("--in-process")  # so that neither pays for reading torch from the disk
    times = [(seconds(), seconds("--in-process")) for _ in range(rounds)]
    on_ray, in_process = map(statistics.median, zip(*times, strict=True))
    ratio = in_process / on_ray
    print(f"medians of {rounds}: on Ray {on_ray:.1f} s, in-process {in_process:.1f} s, ratio {ratio:.2f}")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
