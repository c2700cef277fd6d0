"""What kind of model a trainer has, and so which labels its loss expects.

Most causal models shift the labels themselves: the logits at token i are held to `labels[i + 1]`.
The decoders of encoder-decoder families, such as `BartForCausalLM`, hold them to `labels[i]`, so the
usual labels teach such a model to copy its input. The model is never run to find this out, since it
may be sharded, and a forward pass could change the run.
"""

from typing import Any

from json_regress.plugin import Failure
from json_regress_sft.contract import SHIFTED, UNSHIFTED

LOSS_DOES_NOT_SHIFT = frozenset(
    {
        "bart",
        "bigbird_pegasus",
        "blenderbot",
        "blenderbot-small",
        "cpmant",
        "marian",
        "mbart",
        "mvp",
        "pegasus",
        "plbart",
        "prophetnet",
        "speech_to_text_2",
        "trocr",
        "whisper",
        "xlm",
        "xlm-prophetnet",
        "xlnet",
    }
)
"""By the `model_type` of their configs. A test holds this list to transformers' own source."""


def require_causal(model: Any) -> None:
    """Refuse a model that is not trained to predict each token from the ones before it."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    model = unwrapped(model)
    config = getattr(model, "config", None)
    heads = [kind for kind in type(model).__mro__ if _is_library_class(kind) and "For" in kind.__name__]
    if getattr(config, "is_encoder_decoder", False):
        cause = "has an encoder"
    elif any("ForMaskedLM" in head.__name__ for head in heads):
        cause = "is a masked language model"
    elif heads and not model.can_generate():
        cause = "does not predict the next token"
    elif getattr(config, "model_type", None) in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    ):
        cause = "attends to later tokens, as its config has no is_decoder=True"
    else:
        return
    name = type(model).__name__
    raise Failure("usage_error", f"the audit is for causal language models, and this {name} {cause}")


def require_contract(model: Any, arguments: Any, contract: str | None, uses_model_loss: bool) -> None:
    """Refuse to audit the labels under another contract than the one that the loss has."""
    model = unwrapped(model)
    name = type(model).__name__
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    # With label smoothing, the trainer takes the labels from the model and shifts them itself.
    trainer_shifts = uses_model_loss and arguments.label_smoothing_factor > 0
    if model_type in LOSS_DOES_NOT_SHIFT and not trainer_shifts:
        if contract is None or (uses_model_loss and contract != SHIFTED):
            cause = f"the loss of {name} does not shift the labels: pass contract={SHIFTED!r}"
            if not uses_model_loss:
                cause += f", or {UNSHIFTED!r} if the trainer has a loss of its own that does"
            raise Failure("usage_error", cause)
    elif contract == SHIFTED and uses_model_loss and _is_library_class(type(model)):
        raise Failure("usage_error", f"the loss of {name} shifts the labels itself, so leave contract out")


def _is_library_class(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile`, data parallelism and PEFT."""
    while True:
        if hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif type(model).__module__.startswith("torch.") and hasattr(model, "module"):
            model = model.module
        elif hasattr(model, "get_base_model") and model.get_base_model() is not model:
            model = model.get_base_model()
        else:
            return model
