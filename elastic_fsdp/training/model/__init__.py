"""Building a model, sharding it, and giving it its first values."""
