"""Datasets over Parquet, JSON Lines and text files. `discover` finds the files, and `row_groups` caches rows."""
