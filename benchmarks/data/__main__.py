"""Bytes fetched, speed and waiting on MinIO behind a delaying proxy, and opening a trillion tokens.

`python -m benchmarks.data [PART ...]` exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.data import feeding, opening
from tests.support.proxy import Proxy
from tests.support.s3 import s3_server

PARTS = {"fetched": feeding.fetched, "speed": feeding.speed, "waiting": feeding.waiting, "opening": None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--latency", type=float, default=0.03, help="seconds added to each request")
    arguments = parser.parse_args()
    parts, met = arguments.parts or list(PARTS), []
    with tempfile.TemporaryDirectory() as folder:
        if "opening" in parts:
            met += opening.measure(Path(folder, "sparse"))
        if on_s3 := [PARTS[name] for name in parts if PARTS[name]]:
            with s3_server(Path(folder, "s3")) as server, Proxy(server.endpoint, latency=arguments.latency) as proxy:
                if not server.is_minio:
                    sys.exit("this needs minio on the PATH")
                os.environ.update(server.environment)
                corpora = feeding.Corpora(server.new_bucket(), proxy)
                for part in on_s3:
                    met += part(corpora)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
