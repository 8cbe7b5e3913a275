"""The Ray actors that a driver owns."""
