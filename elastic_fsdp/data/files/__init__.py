"""Datasets over Parquet, JSON Lines and text files.

`discover` finds the files, and `data_file` holds each to one version. `line_file` (with `json_array`) and
`parquet_file` (with `parquet_fetch` and `arrays`) read one in bounded memory, and need no torch.
`lines` and `parquet` have the datasets, and `row_groups` what those share.
"""
