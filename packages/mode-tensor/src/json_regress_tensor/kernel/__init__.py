"""The one numeric kernel.

`errors` decides every pair of values and `norms` sums them. `measures` applies both to rows of a
batch, `scan` to one large tensor in blocks, and `screen` spares them the values that plainly pass.
Non-finite values are expected, so each entry point silences numpy's floating-point warnings.
"""

import numpy as np

# The kernel makes and drops arrays of a megabyte all the time. glibc hands such memory back to the
# system at once, and faulting it in again takes longer than the arithmetic, until it has seen one
# larger block freed (mallopt(3), "dynamic mmap threshold"). This one is never touched, so costs nothing.
np.empty(16 << 20, np.uint8)
