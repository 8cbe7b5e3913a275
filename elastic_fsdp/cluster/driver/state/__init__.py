"""Where the training's state is safe: snapshots, saves, commits, and what a generation starts from."""
