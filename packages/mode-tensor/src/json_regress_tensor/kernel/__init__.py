"""The one numeric kernel.

`errors` decides every pair of values and `norms` sums them. `measures` applies both to rows of a
batch, `scan` to one large tensor in blocks, and `screen` spares them the values that plainly pass.
Non-finite values are expected, so each entry point silences numpy's floating-point warnings.
"""
