"""Building a model (`factory`), sharding it, and giving it its first values (`meta_init`, `warm_start`)."""
