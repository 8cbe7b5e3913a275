"""What one rank does: `loop` drives an `engine`, which builds `model` and `optim`, restores them, and runs each `step`.

Nothing is imported here, so that `reports` and `control` need no torch.
"""
