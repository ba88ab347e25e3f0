"""Decides which layers are quantized, and with which ranges."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from metrix._models import ModelInputs
from metrix._models.function import shapes_of
from metrix.quant._calibration.observations import Observations
from metrix.quant._calibration.ranges import choose_range
from metrix.quant._layers import Layer
from metrix.quant._matching import ModelRecord, OtherModelError, select
from metrix.quant._plan.recipe import LayerPlan, Recipe, in_float, quantized_as
from metrix.quant._plan.smoothing import shortened, smoothing_factors
from metrix.quant._quantizable import InputsNeededError, Quantizable
from metrix.quant._scheme import Scheme


def make_recipe(
    model: Quantizable,
    found: Observations | None,
    method: str,
    ignore: Sequence[str],
    inputs: ModelInputs,
) -> Recipe:
    """The recipe with every layer quantized that the model's scheme allows, less `ignore`."""
    scheme, tensors, smoothing, directions = model.scheme, {}, {}, {}
    if found is None:
        record = ModelRecord(model.layers(inputs), inputs=shapes_of(inputs))
    else:
        layers = _same_layers(model, inputs, found.model, "statistics are")
        record = replace(found.model, layers=layers)
    _check_block_size(record.layers, scheme.block_size)
    choices = [_uncalibrated(layer, scheme) for layer in record.layers]
    if found:
        smoothing = smoothing_factors(model, record.layers, found.tensors)
        directions = {
            it.name: tuple(map(shortened, seen.directions(smoothing.get(it.name))))
            for it in choices
            if it.rounding == "bias_corrected" and (seen := found.tensors.get(it.name))
        }
    if not any(it.activations for it in (scheme, *scheme.exceptions.values())):
        method = "weight-only"
    elif found is None or scheme.dynamic:
        method = "dynamic"
    else:
        method, names = "minmax" if smoothing else method, {it.name for it in choices}
        choices = [_calibrated(it, found, method, smoothing.get(it.name)) for it in choices]
        others = {name: it for name, it in found.tensors.items() if name not in names}
        tensors = {name: choose_range(it, method) for name, it in others.items() if it.finite}
    # Only what was calibrated depends on the model's other arrays, such as its biases.
    if not (smoothing or directions or any(it.range for it in choices)):
        record = replace(record, parameters=())
    recipe = Recipe(record, tuple(choices), method, scheme, tensors, smoothing, directions)
    return _apply_ignore(recipe, record.layers, ignore)


def _check_block_size(layers: Sequence[Layer], block_size: int | None) -> None:
    longest = max((layer.terms for layer in layers), default=0)
    if block_size and 0 < longest < block_size:
        raise ValueError(
            f"block_size={block_size} fits no layer: a block lies along the axis that a layer sums "
            f"over, and the longest of those has {longest} weights; pass a smaller one, or leave "
            "it out for one scale for each output channel"
        )


def _uncalibrated(layer: Layer, scheme: Scheme) -> LayerPlan:
    choice = LayerPlan(layer.name, layer.kind, layer.format(scheme).name)
    return in_float(choice, layer.obstacle) if layer.obstacle else quantized_as(choice, scheme)


def _calibrated(
    choice: LayerPlan, found: Observations, method: str, factors: Sequence[float] | None
) -> LayerPlan:
    """The layer with a fixed range for its input, or in float if it can't have one."""
    if choice.activations is None:
        return choice
    if (seen := found.tensors.get(choice.name)) is None:
        return in_float(choice, "it has no statistics")
    if not (seen.finite or seen.non_finite):
        return in_float(choice, "calibration never reached it")
    if seen.zeros == seen.finite:
        return in_float(choice, "in calibration, its input was always zero or not finite")
    if factors is None:
        return replace(choice, range=choose_range(seen, method))
    # The histogram pools the channels, so only their extremes can be smoothed after the fact.
    lows, highs = np.divide(seen.channel_ranges(), factors)
    return replace(choice, range=(float(np.nanmin(lows)), float(np.nanmax(highs))))


def replay(
    model: Quantizable, recipe: Recipe, ignore: Sequence[str], inputs: ModelInputs, what: str
) -> Recipe:
    """`recipe`, once it is known to fit `model`, with the layers in `ignore` in float too."""
    layers = _same_layers(model, inputs, recipe.model, what)
    precisions = {it.name: it.precision for it in recipe.layers}
    # Version 0.2 took the last layer of an ONNX model for an ordinary one, even if it was tied.
    untied = {
        it.name: replace(own, embeddings=None)
        for it in layers
        if (own := recipe.scheme.for_layer(it.name)).weights != it.format(own)
        if it.kind != "embedding" and precisions.get(it.name) == own.weights.name
    }
    scheme = replace(recipe.scheme, exceptions={**recipe.scheme.exceptions, **untied})
    for layer in layers:
        precision, possible = precisions.get(layer.name, "float32"), layer.format(scheme).name
        if precision != "float32" and (layer.obstacle or precision != possible):
            cause = layer.obstacle or f"its scheme gives that layer {possible}"
            raise ValueError(f"the plan has {layer.name!r} in {precision}, but {cause}")
    return _apply_ignore(replace(recipe, scheme=scheme), layers, ignore)


def _same_layers(
    model: Quantizable, inputs: ModelInputs, record: ModelRecord, what: str
) -> tuple[Layer, ...]:
    """The model's layers, once they are known to be those on record. `what` starts the error."""
    problem = f"the {what} of another model: {{}}. Calibrate this model, with these weights"
    try:
        layers = model.layers(inputs)
    except InputsNeededError:
        if record.inputs is None:
            raise
        try:
            layers = model.layers(inputs := record.inputs)
        except Exception as error:
            cause = f"this one fails on inputs like that one's ({type(error).__name__}: {error})"
            raise OtherModelError(problem.format(cause)) from error
    # Statistics are collected before a scheme is chosen, so they know of no embedding tables.
    has_tables = any(layer.kind == "embedding" for layer in record.layers)
    comparable = tuple(layer for layer in layers if has_tables or layer.kind != "embedding")
    actual = ModelRecord(comparable, record.parameters and model.parameters(inputs))
    if mismatch := record.difference(actual):
        raise OtherModelError(problem.format(mismatch))
    return layers


def _apply_ignore(recipe: Recipe, layers: tuple[Layer, ...], ignore: Sequence[str]) -> Recipe:
    if not layers:
        raise ValueError(
            "there is no layer to quantize: the model has no matrix product or convolution with a "
            "weight. It must hold its weights, as in functools.partial(apply, params), and not "
            "take them among its inputs"
        )
    for name, pattern in select(layers, ignore).items():
        recipe = recipe.in_float([name], f"ignored by {pattern!r}")
    if all(layer.reason is not None for layer in recipe.layers):
        raise ValueError(f"no layer is left to quantize:\n{recipe}")
    return recipe
