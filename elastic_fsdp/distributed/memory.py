"""How much of a node's memory is in use."""

from pathlib import Path

import psutil

# The limit, the usage, and the name of the reclaimable page cache in memory.stat, for cgroup v2 and v1.
_CGROUPS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def usage(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Bytes used and bytes in all: the container's where it has a limit, else the machine's."""
    machine = psutil.virtual_memory()
    for limit_name, usage_name, cache_name in _CGROUPS:
        try:
            limit = int((cgroup / limit_name).read_text())
            used = int((cgroup / usage_name).read_text())
            lines = (cgroup / limit_name).with_name("memory.stat").read_text().splitlines()
        except (OSError, ValueError):  # No such cgroup, or a limit of "max".
            continue
        if limit < machine.total:
            return used - int(dict(line.split() for line in lines).get(cache_name, 0)), limit
    return machine.total - machine.available, machine.total
