"""A run's directory. `log` says which checkpoints are committed, and `retention` which of them to keep.

`requests` is what a tool may ask of a running job. `verify`, `repair` and `gc` are the commands of those names.
`branch` begins a run from another's checkpoint. docs/run-directory.md describes the format.
"""
