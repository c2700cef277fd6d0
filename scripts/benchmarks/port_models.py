"""The real models of the table in `docs/ports.md`, their inputs, and the bugs to plant in their ports."""

import functools
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

TEXTS = {
    "tuning": [
        ("The quick brown fox jumps over the lazy dog, and then it sleeps.", "def add(a, b): return a + b"),
        ("In 1969, two astronauts walked on the Moon while a third waited above.", "It rained all day."),
    ],
    "held-out": [
        ("Interest rates rose again in the third quarter, the bank said on Monday.", "She opened the door."),
        ("SELECT name, COUNT(*) FROM orders GROUP BY name;", "Wo ist der Bahnhof?"),
        ("Whisk two eggs with 150 g of sugar, then fold in the flour and bake.", "Thanks a lot!"),
    ],
}
"""Batches of two texts of different lengths. The margins were chosen on the first set alone."""


@dataclass(frozen=True)
class Model:
    """A model, and the modules in which bugs are planted. Those that it lacks are empty."""

    name: str
    title: str
    loader: str
    blocks: str
    """A regular expression for the names of its repeated blocks."""
    block: str
    linear: str
    square: str
    """A module whose weight can be transposed."""
    norm: str
    activation: str
    branch: str
    """A module whose output its parent adds to the residual stream."""
    attention: str = ""
    positions: str = ""
    image_size: int = 0

    def load(self, attention: str) -> Any:
        options = {"attn_implementation": attention} if self.attention else {}
        model = getattr(transformers, self.loader).from_pretrained(self.name, dtype=torch.float32, **options)
        model.config.use_cache = False
        return model.eval()

    def inputs(self, kind: str) -> list[dict[str, Any]]:
        if self.image_size:
            return [{"pixel_values": _image(texts[0], self.image_size)} for texts in TEXTS[kind]]
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batches = []
        for texts in TEXTS[kind]:
            batch = dict(tokenizer(list(texts), padding=True, return_tensors="pt"))
            if self.loader == "AutoModelForSeq2SeqLM":
                answers = tokenizer(list(reversed(texts)), padding=True, return_tensors="pt")
                batch |= {f"decoder_{key}": answers[key] for key in ("input_ids", "attention_mask")}
            batches.append(batch)
        return batches


def _image(seed: str, size: int) -> Any:
    """Noise at several scales, which like a photograph has most of its contrast in large shapes."""
    generator = torch.Generator().manual_seed(sum(seed.encode()))
    layers = [torch.randn(1, 3, cells, cells, generator=generator) for cells in (2, 4, 8, 16, 32)]
    return sum(torch.nn.functional.interpolate(layer, size, mode="bilinear") for layer in layers) / 2


MODELS = {
    key: Model(**fields)
    for key, fields in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")).items()
}


@dataclass(frozen=True)
class Bug:
    kind: str
    size: str
    plant: Callable[[Any], object]
    """Changes a model."""
    modules: tuple[str, ...]
    """Where it is, and so what must be named."""


def bugs(model: Model, is_16_bit: bool) -> list[Bug]:
    """A bug below a dtype's own rounding changes nothing, so a 16-bit port gets larger ones."""

    def bug(kind: str, size: str, module: str, change: Callable[..., object], *given: object) -> Bug:
        return Bug(kind, size, lambda port: change(port.get_submodule(module), *given), (module,))

    weights = [
        bug("weight", f"{error:.3%}", model.linear, _scale_weight, 1 + error)
        for error in ((0.01, 0.03) if is_16_bit else (1e-5,))
    ]
    scales = [
        bug("attention scale", f"{error:.2%}", model.attention, _scale_attention, 1 + error)
        for error in ((0.02, 0.05, 0.2) if is_16_bit else (1e-4,))
        if model.attention
    ]
    transposed = bug("transposed weight", "", model.square, _transpose_weight)
    residual = bug("residual scale", "", model.branch, _scale_after_call, 0.9 if is_16_bit else 0.999)
    found = [
        *weights,
        *scales,
        bug("epsilon", "", model.norm, _add_to_epsilon, 1e-2 if is_16_bit else 1e-5),
        bug("activation", "", model.activation, _change_activation, is_16_bit),
        transposed,
        bug("skipped block", "", model.block, _skip),
        Bug(residual.kind, "", residual.plant, (model.branch.rpartition(".")[0],)),
        Bug(
            "two at once",
            "",
            lambda port: (transposed.plant(port), weights[-1].plant(port)),
            (model.square, model.linear),
        ),
    ]
    if model.positions:
        found.append(bug("position offset", "", model.positions, _shift_positions))
    if "rotary" in model.positions:
        found.append(bug("rotary layout", "", model.attention, _interleave_rotary))
    return found


def _scale_weight(module: Any, factor: float) -> None:
    module.weight.data = module.weight.data * factor


def _transpose_weight(module: Any) -> None:
    module.weight.data = module.weight.data.transpose(0, 1).contiguous()


def _scale_attention(module: Any, factor: float) -> None:
    module.scaling *= factor


def _add_to_epsilon(module: Any, amount: float) -> None:
    name = "eps" if hasattr(module, "eps") else "variance_epsilon"
    setattr(module, name, getattr(module, name) + amount)


def _change_activation(module: Any, is_16_bit: bool) -> None:
    """Another GELU: by a sigmoid in 16 bits, and in float32 exact for tanh, or the reverse."""
    if is_16_bit:
        module.forward = lambda x: x * torch.sigmoid(1.702 * x)
    else:
        variant = "none" if "NewGELU" in type(module).__name__ else "tanh"
        module.forward = functools.partial(torch.nn.functional.gelu, approximate=variant)


def _skip(module: Any) -> None:
    module.forward = lambda hidden_states, *_, **__: hidden_states


def _scale_after_call(module: Any, factor: float) -> None:
    """The product is taken after all hooks have run, just as if the caller's code took it."""
    base: Any = type(module)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = base.__call__(self, *args, **kwargs)
        return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor

    module.__class__ = type(base.__name__, (base,), {"__call__": call})


def _shift_positions(module: Any) -> None:
    def shifted(value: Any) -> Any:
        return value if value.is_floating_point() else value + 1

    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(
        *map(shifted, args), **{name: shifted(value) for name, value in kwargs.items()}
    )


def _interleave_rotary(module: Any) -> None:
    """Each frequency twice in a row, where the model wants two halves."""
    forward = module.forward

    def interleaved(*args: Any, position_embeddings: Any, **kwargs: Any) -> Any:
        tables = [table.chunk(2, -1)[0].repeat_interleave(2, -1) for table in position_embeddings]
        return forward(*args, position_embeddings=tables, **kwargs)

    module.forward = interleaved
