"""The one global stream of samples, which is the same at every world size.

A checkpoint holds only a place in this stream, so the arithmetic here is stored format. It uses integers and BLAKE2
alone, which no library's version can change. Another order needs another `Style`.

`cursor` walks the stream. `deal` splits an epoch among the lanes, over a `line` of shuffled samples. `carry_over` takes
a stored `position` to the data and the batch sizes of a later job.
"""
