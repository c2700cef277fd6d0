"""The names of training settings, which a tolerance that is meant for weights must not cover.

At `absolute=1e-4`, a learning rate of 1e-5 would match 5e-5, and so would any two epsilons.
"""

OPTIMIZER_SETTINGS = ("param_groups", "base_lrs", "_last_lr")
"""Where torch keeps an optimizer's settings and a scheduler's learning rates. All below them is exact."""

_RATES = ("lr", "base_lr", "initial_lr", "max_lr", "min_lr", "learning_rate", "weight_decay")
_NORMS = ("", "adam_", "norm_", "ln_", "batch_norm_", "group_norm_", "layer_norm_", "layernorm_", "rms_norm_")
SMALL_SETTINGS = frozenset((*_RATES, *(norm + end for norm in _NORMS for end in ("eps", "epsilon"))))
"""Numbers that are tiny by design, as a `config.json` has them. Only a relative tolerance fits those."""
