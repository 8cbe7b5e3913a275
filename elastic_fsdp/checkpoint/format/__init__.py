"""The bytes of one checkpoint: its manifest, chunks and checksums, and what stock DCP needs to read them.

Nothing here touches storage, and only `values` imports torch. docs/checkpoint-format.md describes the format.
"""
