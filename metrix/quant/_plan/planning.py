"""Decides which layers are quantized, and with which ranges."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from metrix._models import ModelInputs
from metrix._models.function import shapes_of
from metrix.quant._calibration.statistics import Statistics
from metrix.quant._jax.model import QuantizableFunction
from metrix.quant._layers import Layer
from metrix.quant._matching import OtherModelError, difference, parameter_difference, select
from metrix.quant._plan.plan import LayerPlan, Plan
from metrix.quant._quantizable import InputsNeededError, Quantizable
from metrix.quant._scheme import Scheme

_INT8 = Scheme()


def make_plan(
    model: Quantizable,
    stats: Statistics | None,
    method: str,
    ignore: str | Iterable[str],
    inputs: ModelInputs,
    scheme: Scheme = _INT8,
) -> Plan:
    """The plan with every layer quantized that can be, less those in `ignore`.

    `model` already follows `scheme`, as `with_scheme` makes it.
    """
    if stats is None:
        layers, shapes = model.layers(inputs), shapes_of(inputs)
    else:
        layers = _same_layers(
            model, inputs, stats._layers, stats._parameters, stats._inputs, "statistics are"
        )
        shapes = stats._inputs
    choices = [LayerPlan(it, None, it.obstacle, it.format(scheme).name) for it in layers]
    _check_block_size(layers, scheme.block_size)
    tensors, smoothing = {}, {}
    if stats is not None and scheme.smooth is not None:
        smoothing = _smoothing(model, stats)
    if scheme.activations is None:
        method = "weight-only"
    elif stats is None or scheme.dynamic:
        method = "dynamic"
    else:
        method = "minmax" if smoothing else method
        choices = [_calibrated(it, stats, method, smoothing.get(it.name)) for it in choices]
        others = [name for name in stats._seen if name not in {layer.name for layer in layers}]
        tensors = {name: it for name in others if (it := stats._range_or_none(name, method))}
    # A layer in float has no format, so that a plan equals the one that is read from its file.
    choices = [LayerPlan(it._layer, None, it.reason) if it.reason else it for it in choices]
    is_calibrated = smoothing or any(it.range for it in choices)
    parameters = stats._parameters if stats and is_calibrated else ()
    plan = Plan(tuple(choices), method, tensors, shapes, scheme, smoothing, parameters)
    return _apply_ignore(plan, layers, ignore)


def _check_block_size(layers: Sequence[Layer], block_size: int | None) -> None:
    longest = max((layer.terms for layer in layers), default=0)
    if block_size and 0 < longest < block_size:
        raise ValueError(
            f"block_size={block_size} fits no layer: a block lies along the axis that a layer sums "
            f"over, and the longest of those has {longest} weights; pass a smaller one, or leave "
            "it out for one scale for each output channel"
        )


def _smoothing(model: Quantizable, stats: Statistics) -> dict[str, tuple[float, ...]]:
    """Each layer's factors, to four digits, which keeps a plan's file small."""
    peaks = {
        name: np.nan_to_num(np.abs(stats.channel_ranges(name)).max(axis=0)) for name in stats.layers
    }
    return {
        name: tuple(float(f"{factor:.4g}") for factor in factors)
        for name, factors in cast(QuantizableFunction, model).smoothing_factors(peaks).items()
    }


def _calibrated(
    choice: LayerPlan, stats: Statistics, method: str, factors: Sequence[float] | None
) -> LayerPlan:
    """The layer with a fixed range for its input, or in float if it can't have one."""
    if choice.reason or choice.kind == "embedding":
        return choice
    if choice.name not in stats._seen:
        return replace(choice, reason="it has no statistics")
    total, zeros, non_finite = stats.counts(choice.name)
    if not total:
        return replace(choice, reason="calibration never reached it")
    if zeros + non_finite == total:
        return replace(choice, reason="in calibration, its input was always zero or not finite")
    if factors is None:
        return replace(choice, range=stats.range(choice.name, method))
    # The histogram pools the channels, so only their extremes can be smoothed after the fact.
    lows, highs = np.divide(stats.channel_ranges(choice.name), factors)
    return replace(choice, range=(float(np.nanmin(lows)), float(np.nanmax(highs))))


def replay_plan(
    model: Quantizable,
    plan: Plan,
    ignore: str | Iterable[str],
    inputs: ModelInputs,
    subject: str = "plan is",
) -> Plan:
    """`plan`, once it is known to fit `model`, with the layers in `ignore` in float too."""
    recorded = [each._layer for each in plan.layers]
    layers = _same_layers(model, inputs, recorded, plan._parameters, plan._inputs, subject)
    precisions = plan.precisions
    for layer in layers:
        precision, possible = precisions.get(layer.name, "float32"), layer.format(plan._scheme).name
        if precision != "float32" and (layer.obstacle or precision != possible):
            cause = layer.obstacle or f"its scheme gives that layer {possible}"
            raise ValueError(f"the plan has {layer.name!r} in {precision}, but {cause}")
    return _apply_ignore(plan, layers, ignore)


def _same_layers(
    model: Quantizable,
    inputs: ModelInputs,
    recorded: Sequence[Layer],
    parameters: Sequence[Layer],
    recorded_inputs: ModelInputs,
    subject: str,
) -> tuple[Layer, ...]:
    """The model's layers, once they are known to be those on record."""
    problem = f"the {subject} of another model: {{}}. Calibrate this model, with these weights"
    try:
        layers = model.layers(inputs)
    except InputsNeededError:
        if recorded_inputs is None:
            raise
        try:
            layers = model.layers(inputs := recorded_inputs)
        except Exception as error:
            cause = f"this one fails on inputs like that one's ({type(error).__name__}: {error})"
            raise OtherModelError(problem.format(cause)) from error
    # Statistics are collected before a scheme is chosen, so they know of no embedding tables.
    has_tables = any(layer.kind == "embedding" for layer in recorded)
    comparable = [layer for layer in layers if has_tables or layer.kind != "embedding"]
    mismatch = difference(recorded, comparable)
    if not mismatch and parameters:
        mismatch = parameter_difference(parameters, model.parameters(inputs))
    if mismatch:
        raise OtherModelError(problem.format(mismatch))
    return layers


def _apply_ignore(plan: Plan, layers: tuple[Layer, ...], ignore: str | Iterable[str]) -> Plan:
    if not layers:
        raise ValueError(
            "there is no layer to quantize: the model has no matrix product or convolution with a "
            "weight. It must hold its weights, as in functools.partial(apply, params), and not "
            "take them among its inputs"
        )
    for name, pattern in select(layers, ignore).items():
        plan = plan._in_float([name], f"ignored by {pattern!r}")
    if all(layer.reason is not None for layer in plan.layers):
        raise ValueError(f"no layer is left to quantize:\n{plan}")
    return plan
