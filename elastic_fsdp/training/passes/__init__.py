"""What a forward and backward pass may do besides computing gradients, and how that is kept like a plain loop's."""
