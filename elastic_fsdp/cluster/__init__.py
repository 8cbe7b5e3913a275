"""Running the training `on_ray` or `in_process`: the `driver`, its `policy`, its `actors` and each `worker`."""
