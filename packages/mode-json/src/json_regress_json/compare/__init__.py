"""From two inputs to findings. `run.py` is the way in, and `walk.py` the algorithm."""
