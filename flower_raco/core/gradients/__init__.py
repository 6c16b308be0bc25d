"""Each record's own gradient, and the exact sum of those gradients after clipping.

`clipping`, `loss` and `linear` need only NumPy. The other modules run torch networks: `backend`
defines a gradient backend (a way to get a network's per-record gradients), `layered` and `general`
hold the backends, and `padded` runs a backend at a fixed batch size. `alignment` makes kernels
round all records of a batch alike, and `probe` tests that they do.
"""
