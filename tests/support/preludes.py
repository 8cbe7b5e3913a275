"""What a test's driver can do before it trains, to meet conditions that this machine does not have."""

import ray


def hide_drains():
    """A Ray without the private call by which the driver sees drains."""
    from ray._private.state import GlobalState

    del GlobalState.get_draining_nodes


def fill_the_nodes():
    """Nodes with no memory to spare for snapshots."""

    def leave_no_room():
        from elastic_fsdp.cluster.slot import snapshots

        snapshots.MAX_MEMORY_FRACTION = 0.0

    ray.init(runtime_env={"worker_process_setup_hook": leave_no_room}, log_to_driver=False)
