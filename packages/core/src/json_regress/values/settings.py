"""The names of training settings, which a tolerance that is meant for weights must not cover.

At `absolute=1e-4`, a learning rate of 1e-5 would match 5e-5, and so would any two epsilons.
"""

OPTIMIZER_SETTINGS = ("param_groups", "base_lrs", "min_lrs", "max_lrs", "eta_min", "_last_lr")
"""Where torch keeps an optimizer's settings and a scheduler's learning rates. All below them is exact."""

SMALL_SETTINGS = ("lr", "lrs", "learning_rate", "learning_rates", "weight_decay", "eps", "epsilon")
"""The last words of numbers that are tiny by design. Only a relative tolerance fits those."""

_SPELLINGS = {word.replace("_", joint) for word in SMALL_SETTINGS for joint in ("_", "-", "")}
_ENDINGS = tuple(separator + word for separator in "_./-" for word in _SPELLINGS)
_LOGGED_RATES = ("lr-", "lr/")
"""How trainers name the rate of each optimizer or group: `lr-AdamW`, `lr/pg0`."""


def is_small_setting(name: str) -> bool:
    """Whether a name is one of `SMALL_SETTINGS`, in any case, or ends in one as a word of its own.

    >>> is_small_setting("rms_norm_eps"), is_small_setting("train/lr"), is_small_setting("max_steps")
    (True, True, False)
    """
    name = name.lower()
    return name in _SPELLINGS or name.endswith(_ENDINGS) or name.rpartition(".")[2].startswith(_LOGGED_RATES)
