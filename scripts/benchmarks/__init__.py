"""The benchmark's rows, one module for each area, and the harness that times them."""
