"""Running comparisons: one pair, two directories, calibration and baselines."""
