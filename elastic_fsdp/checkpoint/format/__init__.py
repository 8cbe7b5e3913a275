"""The bytes of a checkpoint: manifest, chunks, checksums, and what stock DCP needs to read them."""
