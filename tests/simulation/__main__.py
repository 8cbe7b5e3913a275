"""`python -m tests.simulation SEED` replays a seed, and prints its script and all that happened."""

import argparse

from tests.simulation.script import write_script
from tests.simulation.world import World

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("seed", type=int)
script = write_script(parser.parse_args().seed)
print(script)
world = World(script)
try:
    world.run()
finally:
    print(*world.trace, sep="\n")
