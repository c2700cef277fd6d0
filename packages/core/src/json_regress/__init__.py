"""Compare JSON, tensors, trajectories and checkpoints under explicit rules.

The API loads on first use, because pytest imports this package at every start.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from json_regress.api import RegressionError, Report, assert_matches, compare, compare_files

__version__ = "0.2.0"
__all__ = ["RegressionError", "Report", "assert_matches", "compare", "compare_files"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from json_regress import api

    return getattr(api, name)
