"""What lets one process serve generation after generation. It needs no Ray."""
