"""How status and report grow with a run: `python -m benchmarks.watching`. The events are scripted."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from elastic_fsdp.observe import batching
from tests.support.scripts import Driver


def write_run(location, steps):
    """Four drivers, steps of 2 s, and 100 crashes."""
    noise, stretch = random.Random(0), steps // 100
    batching.MAX_WAITING = 2 * steps  # the script outruns the writer, which must drop nothing
    for number in range(4):
        driver = Driver(location, ago=(4 - number) * (0.55 * steps + 3000), steps=steps).resume(30)
        for crash in range(25):
            while driver.step < (25 * number + crash + 1) * stretch:
                driver.train(1, 2.0, loss=2 + 8 / (1 + driver.step / stretch) + noise.gauss(0, 0.1))
            driver.commit().train(3, 2.0).crash(3)
            driver.resume(20, driver.step - 3, cause="crash", workers=noise.choice([4, 6, 8]))
        driver.emit("end", outcome="stopped", step=driver.step).log.release("stopped")
        driver.writer.close(600)


def seconds(*words):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "elastic_fsdp.cli", *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--page", type=Path, help="keep the last report here")
    arguments = parser.parse_args()
    for steps in arguments.steps:
        with tempfile.TemporaryDirectory() as directory:
            run, page = Path(directory, "run"), arguments.page or Path(directory, "report.html")
            write_run(run, steps)
            stored = sum(path.stat().st_size for path in run.glob("events/*.jsonl"))
            commands = {"ls": [], "status": [], "report": ["--output", page]}
            best = {name: min(seconds(name, run, *more) for _ in range(3)) for name, more in commands.items()}
            times = ", ".join(f"{name} {value:.2f} s" for name, value in best.items())
            print(f"{steps:,} steps: events {stored / 2**20:.0f} MiB, page {page.stat().st_size >> 10} KiB; {times}")


if __name__ == "__main__":
    main()
