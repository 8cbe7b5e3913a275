"""Data for fine-tuning, of which only the answers are trained.

`formats` turns a row into an example, with the checks of `messages`. `template` turns that into tokens and a mask: it
gets the text from `rendering`, and the assistant's parts of it from `turns`.

`source` finds such data in files, and `rows` reads it. The `dataset` makes `samples` of it, with `packing`, and a job
begins with its `preview`.
"""
