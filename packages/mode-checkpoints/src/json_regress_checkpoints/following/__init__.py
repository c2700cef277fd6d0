"""A reference that follows a port, so that each difference belongs to one layer.

The port is recorded first. The reference then records its own value at each layer, and goes on with the
port's. Take three layers that each double their input, of which the port gets the second wrong:

    layer    port    reference alone    reference that follows
    a        2       2                  2
    b        5       4  differs         4   differs, and goes on with 5
    c        10      8  differs         10

A second run that follows, the yardstick, is the reference in another dtype. How far it lies from the first
is the error that an honest implementation makes in that layer, on these inputs, and that sets the limit.
"""
