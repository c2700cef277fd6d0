"""Audit tokenized fine-tuning data for label bugs.

Names load on first use: this package is imported whenever json-regress looks for a mode.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from json_regress.plugin import Failure, Report
    from json_regress_sft.api import audit, audit_jsonl, compare, input_limit_utf16
    from json_regress_sft.trainers.callback import AuditCallback as AuditCallback
    from json_regress_sft.trainers.trainer import AuditFailed, audit_trainer

# AuditCallback is left out, so that `import *` does not need transformers.
__all__ = [
    "AuditFailed",
    "Failure",
    "Report",
    "audit",
    "audit_jsonl",
    "audit_trainer",
    "compare",
    "input_limit_utf16",
]
_MODULES = {
    "AuditCallback": "trainers.callback",
    "AuditFailed": "trainers.trainer",
    "audit_trainer": "trainers.trainer",
}


def __getattr__(name: str) -> object:
    if name not in __all__ and name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)
