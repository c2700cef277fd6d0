"""The one numeric kernel: how far apart two arrays are, and whether that is within the tolerances.

Take `expected = [1.0, 2.0, inf]` and `actual = [1.0, 2.5, inf]`, under `absolute=0.1`.

1. `screen` subtracts in float32, and sets aside what plainly passes. That is the first pair here, and
   nearly every pair of a large tensor.
2. `elementwise` decides the others in float64. 2.0 against 2.5 fails with an error of 0.5, and the
   equal infinities match.
3. `norms` sums the finite pairs if a norm is wanted: `relative_l2` is 0.5 / sqrt(1 + 6.25) = 0.186.
4. `measures` holds these figures and gives the verdict. One value fails `absolute`, so the tensor
   fails, unless a tolerance on a norm, such as `relative_l2=0.2`, passes it as a whole.

There are two ways in. `measures.measure_rows` takes many small tensors at once, as the rows of a matrix,
and `scan.Scan` takes one large tensor a block at a time. Values that are not finite are expected, so
both silence numpy's floating-point warnings. `totals` gathers a scan's sums, `rows` averages the errors of
rows, and `places` lets the screen run on a GPU.
"""
