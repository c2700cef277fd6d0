"""Record a model layer by layer, and find its first divergence.

The recorders are in `json_regress_checkpoints.recorder` and `json_regress_checkpoints.torch`.
"""
