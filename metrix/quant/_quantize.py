"""Plans which layers run in int8, and builds the model that follows the plan."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from metrix._models import InputsNeededError, Layer, Model, as_model
from metrix._models.base import ALREADY_QUANTIZED, QuantizedCopy
from metrix._models.signature import shapes_of
from metrix._util.files import PathLike
from metrix.quant._matching import difference, select
from metrix.quant._plan import LayerPlan, Plan
from metrix.quant._quantized_model import QuantizedModel
from metrix.quant._ranges import check_method
from metrix.quant._statistics import Statistics


def quantize_model(
    model: Any,
    stats: Statistics | PathLike | None = None,
    *,
    method: str = "percentile",
    ignore: str | Iterable[str] = (),
    plan: Plan | PathLike | None = None,
) -> QuantizedModel:
    """`model`, with its matrix products and convolutions as int8 x int8 -> int32.

    Args:
        model: a JAX callable or the path of an ONNX file. It is not changed.
        stats: statistics or their file, for fixed input ranges. Without them each row finds its own
            range, and a JAX model's layers are known once the result has had its first batch.
        method: how `Statistics.range` chooses the ranges.
        ignore: layers to leave in float, by name, glob, or type ("linear" or "conv").
        plan: an earlier result's `plan`, or its file. It sets the ranges and precisions.
    """
    source = as_model(model)
    check_method(method)
    stats, plan = _loaded(stats, Statistics, "stats"), _loaded(plan, Plan, "plan")
    if isinstance(ignore, Iterable) and not isinstance(ignore, str):
        ignore = tuple(ignore)
    if isinstance(source, QuantizedCopy):
        raise TypeError(ALREADY_QUANTIZED)
    if method not in ("percentile", plan and plan.method) and (plan or stats is None):
        cause = "the plan already has its ranges" if plan else "there are no stats to choose from"
        raise ValueError(f"method={method!r} would do nothing, since {cause}; leave it out")
    planner: Callable[..., Plan]
    if plan is None:
        planner = functools.partial(make_plan, source, stats, method=method, ignore=ignore)
    else:
        planner = functools.partial(_replay, source, plan, ignore)
    quantized = QuantizedModel(source, planner)
    with contextlib.suppress(InputsNeededError):
        quantized._model.plan()  # What can be checked without a batch is checked now.
    return quantized


def make_plan(
    model: Model,
    stats: Statistics | None,
    *,
    method: str = "percentile",
    ignore: str | Iterable[str] = (),
    inputs: Any = None,
) -> Plan:
    """The plan with every layer in int8 that can be, less those in `ignore`."""
    if stats is None:
        layers = model.layers(inputs)
        choices = tuple(LayerPlan(_weight_of(it), None, it.obstacle) for it in layers)
        plan = Plan(choices, "dynamic", {}, shapes_of(inputs))
        return _finished(plan, layers, ignore)
    layers = _same_layers(model, inputs, stats._layers, stats._inputs, "statistics are")
    names = {layer.name for layer in layers}
    others = {name: stats._range_or_none(name, method) for name in stats._seen if name not in names}
    tensors = {name: bounds for name, bounds in others.items() if bounds}
    choices = tuple(_calibrated(layer, stats, method) for layer in layers)
    return _finished(Plan(choices, method, tensors, stats._inputs), layers, ignore)


def _calibrated(layer: Layer, stats: Statistics, method: str) -> LayerPlan:
    if layer.obstacle or layer.name not in stats._seen:
        return LayerPlan(_weight_of(layer), None, layer.obstacle or "it has no statistics")
    total, zeros, non_finite = stats.counts(layer.name)
    if not total:
        return LayerPlan(layer, None, "calibration never reached it")
    if zeros + non_finite == total:
        return LayerPlan(layer, None, "in calibration, its input was always zero or not finite")
    return LayerPlan(layer, stats.range(layer.name, method))


def _replay(model: Model, plan: Plan, ignore: str | Iterable[str], *, inputs: Any) -> Plan:
    recorded = [each._layer for each in plan.layers]
    layers = _same_layers(model, inputs, recorded, plan._inputs, "plan is")
    for layer in layers:
        if layer.obstacle and plan.precisions[layer.name] == "int8":
            raise ValueError(f"the plan has {layer.name!r} in int8, but {layer.obstacle}")
    return _finished(plan, layers, ignore)


def _same_layers(
    model: Model, inputs: Any, recorded: Iterable[Layer], recorded_inputs: Any, subject: str
) -> tuple[Layer, ...]:
    """The model's layers, once they are known to be those on record."""
    problem = f"the {subject} of another model: {{}}. Calibrate this model, with these weights"
    try:
        layers = model.layers(inputs)
    except InputsNeededError:
        if recorded_inputs is None:
            raise
        try:
            layers = model.layers(recorded_inputs)
        except Exception as error:
            cause = f"this one fails on inputs like that one's ({type(error).__name__}: {error})"
            raise ValueError(problem.format(cause)) from error
    if mismatch := difference(tuple(recorded), layers):
        raise ValueError(problem.format(mismatch))
    return layers


def _finished(plan: Plan, layers: tuple[Layer, ...], ignore: str | Iterable[str]) -> Plan:
    if not layers:
        raise ValueError(
            "there is no layer to quantize: the model has no matrix product or convolution with a "
            "weight. It must hold its weights, as in functools.partial(apply, params), and not "
            "take them among its inputs"
        )
    for name, pattern in select(layers, ignore).items():
        plan = plan._in_float([name], f"ignored by {pattern!r}")
    if "int8" not in plan.precisions.values():
        raise ValueError(f"no layer is left to quantize:\n{plan}")
    return plan


def _weight_of(layer: Layer) -> Layer:
    return dataclasses.replace(layer, obstacle=None)


def _loaded(given: Any, kind: Any, name: str) -> Any:
    if isinstance(given, str | os.PathLike):
        return kind.load(given)
    if given is None or isinstance(given, kind):
        return given
    raise TypeError(
        f"{name} must be a {kind.__name__} or the path of its file; got a {type(given).__name__}"
    )
