"""Running the training on a changing Ray cluster: the `driver`, its `policy`, its `actors` and each `worker`."""
