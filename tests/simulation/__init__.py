"""A cluster in virtual time, under the real supervisor, policy, recovery and commit code.

`script` turns a seed into settings and events, `world` plays them, and `invariants` says what must hold meanwhile.
`slots`, `workers`, `generation` and `storage` stand in for Ray, the training processes and the object store.
"""
