"""`quantize_model`, and the model that it returns."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from jax.typing import DTypeLike

from metrix._models import (
    Handle,
    Inputs,
    InputsNeededError,
    Model,
    ModelLike,
    Outputs,
    Ranges,
    Scheme,
    as_float_model,
)
from metrix._util import checks
from metrix._util.files import PathLike
from metrix.quant._check import check_outputs
from metrix.quant._plan import Plan
from metrix.quant._planning import make_plan, replay_plan
from metrix.quant._ranges import METHODS
from metrix.quant._statistics import Statistics

Stored = TypeVar("Stored", Statistics, Plan)


class _Planned(Model):
    """Plans and quantizes on first use, since a JAX model's layers may take a batch to find."""

    obstacle = "this model is already quantized; start from the float model"

    def __init__(self, source: Model, planner: Callable[[Inputs], Plan]) -> None:
        self._source, self._planner = source, planner
        self.provider, self.takes_devices = source.provider, source.takes_devices
        self._built: tuple[Plan, Model] | None = None

    def build(self, inputs: Inputs = None) -> tuple[Plan, Model]:
        if self._built is None:
            plan = self._planner(inputs)
            self._built = plan, self._source.quantized(plan._ranges)
        return self._built

    def __call__(self, inputs: Inputs) -> Outputs:
        return self.build(inputs)[1](inputs)

    def weight_bytes(self, inputs: Inputs = None) -> int | None:
        return self.build(inputs)[1].weight_bytes(inputs)

    def on(self, provider: str) -> Model:
        moved = _Planned(self._source.on(provider), self._planner)
        if self._built:
            moved._built = self._built[0], self._built[1].on(provider)
        return moved

    @property
    def source(self) -> Model:
        return self._source

    @property
    def ranges(self) -> Ranges:
        return self.build()[0]._ranges


class QuantizedModel(Handle):
    """A model with some of its layers in int8, as `quantize_model` and `tune` return it.

    Call it as you would the float model, at any batch size. Print it for a table of its layers.
    A JAX model that was quantized without statistics finds its layers on its first call, and until
    then its properties raise `ValueError`.

    Example:
        >>> import numpy as np
        >>> weight = np.float32([[1, 0], [0, 2]])
        >>> int8 = quantize_model(lambda x: x @ weight)
        >>> int8(np.float32([[255, 100]])).round().tolist()
        [[255.0, 200.0]]
        >>> int8.precisions, int8.float_layers
        ({'weight': 'int8'}, {})
    """

    _model: _Planned

    def __init__(self, model: _Planned, remarks: Iterable[str] = ()) -> None:
        self._model, self._remarks = model, tuple(remarks)

    def __call__(self, inputs: Inputs) -> Outputs:
        """Return the outputs for one batch of `inputs`, in the float model's form."""
        return self._model(inputs)

    @property
    def plan(self) -> Plan:
        """Each layer's range and precision, which `quantize_model(model, plan=...)` replays."""
        return self._model.build()[0]

    @property
    def precisions(self) -> dict[str, str]:
        """`{layer: "int8" | "float32"}`, in order of execution."""
        return self.plan.precisions

    @property
    def float_layers(self) -> dict[str, str]:
        """`{layer: reason}` for each layer that is left in float."""
        return {layer.name: layer.reason for layer in self.plan.layers if layer.reason is not None}

    def save(self, path: PathLike) -> None:
        """Write an ONNX model as a standard QDQ file, atomically.

        Args:
            path: the file to write.

        Raises:
            TypeError: if this is a JAX model, which has no file format. Save its `plan` instead.
            FileExistsError: if `path` holds the float model.
        """
        self._model.build()[1].save(path)

    def weight_bytes(self, inputs: Inputs = None) -> int | None:
        """Measure all the arrays that the model runs on, those in float included.

        Args:
            inputs: one batch, for a JAX model whose layers are not known yet.

        Returns:
            Their size in bytes.
        """
        return self._model.weight_bytes(inputs)

    def __repr__(self) -> str:
        try:
            return f"<QuantizedModel: {self.plan._summary}>"
        except InputsNeededError:
            return "<QuantizedModel: its layers are found on the first call>"

    def __str__(self) -> str:
        try:
            return "\n".join([str(self.plan), *self._model.source.remarks(), *self._remarks])
        except InputsNeededError:
            return repr(self)


def quantize_model(
    model: ModelLike,
    stats: Statistics | PathLike | None = None,
    *,
    weights: DTypeLike = "int8",
    activations: DTypeLike | None = "int8",
    embeddings: DTypeLike | None = "auto",
    block_size: int | None = None,
    symmetric: bool = False,
    smooth: float | None = None,
    rounding: str = "nearest",
    method: str = "percentile",
    ignore: str | Iterable[str] = (),
    plan: Plan | PathLike | None = None,
    provider: str | None = None,
) -> QuantizedModel:
    """Make a copy of `model` whose matrix products and convolutions are int8 x int8 -> int32.

    A weight's codes are `round(w / s)`, where `s = max|w| / 127` for each output channel. An
    input's 256 codes span its range. The result is checked against `model` on a few calibration
    examples, and a `RuntimeWarning` names any layer that ruins the outputs. Statistics from a file
    hold no examples, so with those there is no check.

    Args:
        model: a JAX callable or the path of an ONNX file. It is not changed.
        stats: statistics or their file, for fixed input ranges. Without them each row finds its own
            range, and a JAX model's layers are known once the result has had its first batch.
        method: how `Statistics.range` chooses the ranges.
        ignore: layers to leave in float, by name, glob, or type ("linear" or "conv").
        plan: an earlier result's `plan`, or its file. It sets the ranges and precisions.
        provider: the execution provider on which an ONNX model runs, such as "cuda".

    Returns:
        The quantized model.

    Raises:
        TypeError: if `model` is a PyTorch module, is already quantized, or can't be traced by JAX.
        ValueError: if `stats` or `plan` is of another model, if `ignore` matches no layer, if no
            layer is left to quantize, or if `provider` is not available.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> params = {"hidden": np.eye(2, dtype="float32"), "head": np.ones((2, 1), "float32")}
        >>> def model(x):
        ...     return x @ params["hidden"] @ params["head"]
        >>> stats = quant.collect_statistics(model, [np.float32([[0, 1], [2, 3]])])
        >>> quant.quantize_model(model, stats, ignore="head").precisions
        {'hidden': 'int8', 'head': 'float32'}
    """
    source = as_float_model(model, provider)
    scheme = Scheme.of(
        weights=weights,
        activations=activations,
        embeddings=embeddings,
        block_size=block_size,
        symmetric=symmetric,
        smooth=smooth,
        rounding=rounding,
    )
    stats, plan = loaded(stats, Statistics, "stats"), loaded(plan, Plan, "plan")
    if isinstance(ignore, Iterable) and not isinstance(ignore, str):
        ignore = tuple(ignore)
    scheme = _settled(scheme, method, stats, plan)
    source = source.with_scheme(scheme)
    if plan is None:
        planner = functools.partial(make_plan, source, stats, method, ignore, scheme=scheme)
        planned = _Planned(source, planner)
    else:
        planned = _Planned(source, functools.partial(replay_plan, source, plan, ignore))
    remarks = []
    with contextlib.suppress(InputsNeededError):  # What needs no batch is checked at once.
        plan, int8 = planned.build()
        remarks = [check_outputs(source, int8, plan, stats._sample)] if stats else []
    return QuantizedModel(planned, remarks)


def _settled(scheme: Scheme, method: str, stats: Statistics | None, plan: Plan | None) -> Scheme:
    """The scheme to follow, once the arguments are known to fit together."""
    checks.choice("method", method, (*METHODS, "dynamic"))
    idle = None
    if plan:
        idle = None if method == plan.method else "the plan already has its ranges"
    elif scheme.activations is None:
        idle = "activations=None leaves the layers' inputs in float"
    elif stats is None and method != "dynamic":
        idle = "there are no stats to choose from"
    if idle and method != "percentile":
        raise ValueError(f"method={method!r} would do nothing, since {idle}; leave it out")
    if plan:
        if scheme not in (Scheme(), plan._scheme):
            raise ValueError(f"the plan was made with {plan._scheme}, so leave out {scheme}")
        return plan._scheme
    if stats is None and (scheme.smooth is not None or scheme.rounding == "gptq"):
        option = 'rounding="gptq"' if scheme.smooth is None else f"smooth={scheme.smooth}"
        raise ValueError(f"{option} needs stats; get them from collect_statistics(model, batches)")
    is_dynamic = scheme.activations is not None and (stats is None or method == "dynamic")
    return dataclasses.replace(scheme, dynamic=is_dynamic)


def loaded(given: Stored | PathLike | None, kind: type[Stored], name: str) -> Stored | None:
    """The argument `name` as an object of this `kind`, read from its file if it is a path."""
    if isinstance(given, str | os.PathLike):
        return kind.load(given)
    if given is None or isinstance(given, kind):
        return given
    raise TypeError(
        f"{name} must be a {kind.__name__} or the path of its file; got a {type(given).__name__}"
    )
