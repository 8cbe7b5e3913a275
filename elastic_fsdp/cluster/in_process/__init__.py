"""A cluster of one worker, which is the calling thread. The driver and the worker are the usual ones."""
