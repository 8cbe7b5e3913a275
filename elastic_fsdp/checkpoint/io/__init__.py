"""Moving one checkpoint's shards between memory and a store.

A save goes through `staging` and `writer`. A load goes through `reader`, `read_plan` and `fetch`, which is where
every byte is verified against its checksum.
"""
