"""Python values in mode `tensor`: as named tensors, as baselines, and inside the other modes."""
