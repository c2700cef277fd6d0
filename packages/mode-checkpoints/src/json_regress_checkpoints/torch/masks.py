"""Where each call of a model has padding, from the `attention_mask` that `record` was given."""

import inspect

import torch

from json_regress_checkpoints.format.padding import padding_of
from json_regress_checkpoints.torch.models import has_encoder_and_decoder
from json_regress_checkpoints.torch.trials import TOKEN_ARGUMENTS, Call
from json_regress_tensor.api import Array


class Masks:
    """Gives the padding of each call, from `record`'s `attention_mask`: a tensor, or an argument's name."""

    def __init__(self, model: "torch.nn.Module", attention_mask: "torch.Tensor | str") -> None:
        if has_encoder_and_decoder(model):
            raise ValueError(
                "one attention mask cannot be both an encoder's and a decoder's: record each alone"
            )
        parameters = inspect.signature(model.forward).parameters
        if isinstance(attention_mask, str):
            self.name, self.tensor = attention_mask, None
            if self.name.endswith("padding_mask"):
                raise ValueError(f"{self.name!r} is true at padding: give its inverse, as a tensor")
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            if self.name not in parameters and not takes_any:
                raise ValueError(f"the model has no argument {self.name!r}")
        else:
            self.name, self.tensor = "attention_mask", attention_mask
            padding_of(attention_mask)  # A bad mask is refused before the run.

    def padding(self, call: Call) -> Array | None:
        """Where the tokens that this call computes are padding. None unless some are and some are not."""
        arguments = call.named()
        mask = arguments.get(self.name) if self.tensor is None else self.tensor
        if mask is None:
            return None
        is_padding = padding_of(mask)
        fed = [arguments[name] for name in TOKEN_ARGUMENTS if arguments.get(name) is not None]
        if fed and fed[0].shape[1] != is_padding.shape[1]:
            if self.tensor is not None:  # It is the prompt's mask, and this is a later step.
                return None
            # With a cache, the mask also covers the earlier tokens, which this call does not compute.
            is_padding = is_padding[:, -fed[0].shape[1] :]
        return is_padding if is_padding.any() and not is_padding.all() else None
