"""What kind of quantized model is wanted. `quantize_model`'s options are checked here."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from metrix._util import checks
from metrix.quant._kernels.formats import FORMATS, INT8, Format, find_format
from metrix.quant._kernels.gptq import LATEST_VERSION

WEIGHT_FORMATS = {name: each for name, each in FORMATS.items() if each.bits <= 8}
ACTIVATION_FORMATS = {name: it for name, it in FORMATS.items() if it.bits == 8 and it.is_signed}
ROUNDINGS = ("nearest", "bias_corrected", "gptq")


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The formats of a quantized model, and how its weights are rounded. The default is INT8.

    Attributes:
        weights: the format of the layers' weights.
        activations: the format of the layers' inputs, or None if they stay in float.
        embeddings: the format of embedding tables, or None if they stay in float.
        block_size: how many weights along a layer's summed axis share a scale. None means all.
        symmetric: whether the inputs' ranges are centred on zero, so that zero points are 0.
        smooth: SmoothQuant's migration strength, or None for no smoothing.
        rounding: one of `ROUNDINGS`.
        dynamic: whether inputs find their ranges as the model runs. Equality ignores it.
        gptq_version: which form of GPTQ rounds the weights. Equality ignores it too.
        exceptions: the layers that follow another scheme, by name. Those have no exceptions.
    """

    weights: Format = INT8
    activations: Format | None = INT8
    embeddings: Format | None = None
    block_size: int | None = None
    symmetric: bool = False
    smooth: float | None = None
    rounding: str = "nearest"
    dynamic: bool = dataclasses.field(default=False, compare=False)
    gptq_version: int = dataclasses.field(default=LATEST_VERSION, compare=False)
    exceptions: Mapping[str, "Scheme"] = dataclasses.field(default_factory=dict, hash=False)

    def for_layer(self, name: str) -> "Scheme":
        """The scheme of one layer. Layers that share a weight must have the same."""
        return self.exceptions.get(name) or dataclasses.replace(self, exceptions={})

    @property
    def needs_examples(self) -> bool:
        """Whether any layer is rounded by GPTQ."""
        return any(each.rounding == "gptq" for each in (self, *self.exceptions.values()))

    @classmethod
    def of(
        cls,
        *,
        weights: object = "int8",
        activations: object = "int8",
        embeddings: object = "auto",
        block_size: object = None,
        symmetric: object = False,
        smooth: object = None,
        rounding: Any = "nearest",
    ) -> Self:
        """The scheme for these arguments of `quantize_model`, once each is known to be valid."""
        if isinstance(embeddings, str) and embeddings == "auto":
            embeddings = weights if activations is None else None
        if checks.flag("symmetric", symmetric) and activations is None:
            raise ValueError(
                "symmetric=True would do nothing, since it is about the ranges of activations, and "
                "activations=None leaves those in float; leave it out"
            )
        return cls(
            find_format("weights", weights, WEIGHT_FORMATS),
            _optional_format("activations", activations, ACTIVATION_FORMATS),
            _optional_format("embeddings", embeddings, WEIGHT_FORMATS),
            None if block_size is None else checks.whole("block_size", block_size, least=1),
            bool(symmetric),
            None if smooth is None else checks.number("smooth", smooth, least=0, most=1),
            checks.choice("rounding", rounding, ROUNDINGS),
        )

    def arguments(self) -> dict[str, str | float | None]:
        """The plain values from which `of` makes this scheme."""
        others = "dynamic", "gptq_version", "exceptions"
        fields = {k: v for k, v in vars(self).items() if k not in others}
        return {name: str(it) if isinstance(it, Format) else it for name, it in fields.items()}

    def __str__(self) -> str:
        """The arguments that differ from the default, as the user would write them."""
        usual = Scheme(embeddings=None if self.activations else self.weights).arguments()
        changed = {name: value for name, value in self.arguments().items() if value != usual[name]}
        return ", ".join(f"{name}={value!r}" for name, value in changed.items()) or "int8"


def _optional_format(argument: str, given: object, among: dict[str, Format]) -> Format | None:
    return None if given is None else find_format(f"{argument}, unless it is None,", given, among)
