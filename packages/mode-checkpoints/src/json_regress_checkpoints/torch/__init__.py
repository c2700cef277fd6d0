"""Records a PyTorch model layer by layer or while it trains, and checks a port of it."""

from json_regress_checkpoints.torch.ports import compare_models
from json_regress_checkpoints.torch.recording import record
from json_regress_checkpoints.torch.training import record_training

__all__ = ["compare_models", "record", "record_training"]
