"""What a seed decides before anything runs: the job, the machines, and the events."""

import math
import random
from dataclasses import dataclass

LATEST_TICK = 3.0
KINDS = {
    "kill": 4,
    "freeze": 2,
    "join": 5,
    "drain": 5,
    "lose": 2,
    "silence": 1,
    "outage": 2,
    "take over": 1,
    "kill spare": 1,
    "kill slot": 1,
    "hang": 0.7,
    "return": 1.5,  # A node falls silent, and comes back.
    "slow down": 1,
    "join cut off": 1,  # A node joins that fails its proof.
    "save": 0.7,
    "scale": 1,
    "stop": 0.5,
}
MOMENTS = ("any time", "boot", "restore", "save", "commit", "hand-over", "kept step", "end")
_SECONDS = {
    "freeze": (3, 15, math.inf, math.inf),
    "drain": (0, 2, 5, 10, 30, 120, math.inf),
    "silence": (20, 45, 360),
    "return": (3, 8, 20, 90),
    "slow down": (30, 200, 400),
    "join cut off": (60, 400),
    "outage": (1, 20, 70, 200),
    "take over": (0, 0, 40, math.inf),
}


@dataclass(frozen=True)
class Event:
    kind: str
    moment: str
    """What it waits for, if that comes within half a minute."""
    delay: float
    target: int
    """Chooses among the workers or the nodes."""
    seconds: float
    """The notice of a drain. Otherwise how long the trouble lasts."""


@dataclass(frozen=True)
class Script:
    seed: int
    settings: dict
    device: str
    endless: bool
    """Otherwise each job has a few hundred steps, and the run is extended when it has finished."""
    snapshots_fit: bool
    node_sizes: tuple[int, ...]
    """The slots of the nodes, in turns."""
    nodes: int
    step_seconds: float
    """At the largest size."""
    boot_seconds: float
    upload_seconds: float
    factory_seconds: float
    spent: bool
    """The recipe's workers can serve only one generation."""
    events: tuple[Event, ...]
    early_ends: float = 0.0
    """The share of the lengths of the run at which its loop ends before the last step."""
    frozen_for: int = 0
    """The model has frozen weights, which change once in this many steps. With 0 it has none."""
    late_leavers: float = 0.05
    """The share of a fault's survivors that do not leave in time."""
    refusals: float = 0.01
    """The share of the requests for slots that Ray refuses."""
    ticks: tuple[float, ...] = (0.1, 1.0, 2.0, LATEST_TICK)

    def __str__(self):
        head = ", ".join(f"{name}={value}" for name, value in vars(self).items() if name != "events")
        return "\n".join([head, *(f"{number:4} {event}" for number, event in enumerate(self.events))])


def write_script(seed, length=50):
    draw = random.Random(seed)
    smallest = draw.randint(1, 3)
    largest = smallest + draw.choice((0, 1, 2, 3, 5))
    node_sizes = draw.choice(((1,), (1,), (1,), (2,), (2,), (4, 1)))
    slots_per_node = sum(node_sizes) / len(node_sizes)
    settings = {
        "workers": (smallest, largest),
        "worker_multiple": draw.choice((1, 1, 2)) if largest > smallest else 1,
        "global_batch": draw.choice((8, 60)),
        "micro_batch": 1,
        "standby": draw.random() < 0.6,
        "snapshot_every": draw.choice((None, None, None, 0, 3)),
        "checkpoint_every": draw.choice((4, 15, "20s", "10m")),
        "keep": draw.randint(1, 3),
        "keep_every": draw.choice((None, 5, 7, 25)),
    }
    if draw.random() < 0.2:
        settings |= {"eval_every": 9, "keep_best": "loss"}

    nodes = first_nodes = math.ceil(draw.randint(smallest, largest) / slots_per_node)
    events = []
    for _ in range(length):
        # The cluster is drawn back towards the sizes that the job can use.
        room = nodes * slots_per_node
        weights = KINDS | {"join": 40 if room < smallest else 2 if room > largest else 8}
        [kind] = draw.choices(list(weights), list(weights.values()))
        nodes = max(0, nodes + kind.startswith("join") - (kind in ("drain", "lose", "silence")))
        moment = draw.choice(("any time", *MOMENTS))
        delay = draw.uniform(0, 30) if moment == "any time" else draw.choice((0, 0.2, 1, 3)) * draw.random()
        events.append(Event(kind, moment, round(delay, 2), draw.randrange(840), draw.choice(_SECONDS.get(kind, (0,)))))
    return Script(
        seed=seed,
        settings=settings,
        device=draw.choice(("cpu", "cuda")),
        endless=draw.random() < 0.6,
        snapshots_fit=draw.random() < 0.9,
        node_sizes=node_sizes,
        nodes=first_nodes,
        step_seconds=draw.choice((1.0, 2.0, 4.0)),
        boot_seconds=draw.choice((4.0, 15.0)),
        upload_seconds=draw.choice((0.5, 4.0, 12.0, 40.0)),
        factory_seconds=draw.choice((0.1, 0.1, 0.1, 8.0)),
        spent=draw.random() < 0.15,
        events=tuple(events),
        early_ends=draw.choice((0.0, 0.0, 0.5, 0.9)),
        frozen_for=draw.choice((0, 0, 40, 10**9)),
    )
