"""Chooses each layer's form when there are statistics, and the user has left the inputs open."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from metrix.quant._kernels.formats import INT8
from metrix.quant._plan.recipe import Recipe, mixed
from metrix.quant._search.forms import Form, Forms

WITHOUT_STATISTICS = (
    "Without statistics, only the weights are quantized, which is safe without data."
)

# A product keeps its float input if int8 would put its signal-to-noise ratio below the first of
# these. The later ones serve if the model then fails its check.
_FLOORS_DB = (32, 36, math.inf)
# In a convolutional network, noise averages out over the positions, and a float input costs much
# speed, since the values stay in 8 bits from layer to layer.
_CONVOLUTIONAL_SLACK_DB = 20
_LEAST_GAIN_DB = 1


def tolerance(recipe: Recipe) -> float:
    """The check's severity up to which a model is kept. A text model's errors add up by token."""
    if _is_convolutional(recipe):
        return 10
    return 0.3 if any(it.is_table for it in recipe.model.layers) else 1


def _is_convolutional(recipe: Recipe) -> bool:
    return 2 * sum(it.kind == "conv" for it in recipe.layers) >= len(recipe.layers)


def default_recipes(
    forms: Forms, weight_only: Recipe, given: Mapping[str, Any]
) -> Iterator[Recipe]:
    """Up to three recipes, each with more of the layers' inputs in float than the one before."""
    symmetric = given.get("symmetric", False)
    scheme = dataclasses.replace(weight_only.scheme, activations=INT8, symmetric=symmetric)
    if symmetric:  # It is about int8 inputs, so a backend that can't have those must say so.
        forms.source.with_scheme(scheme)
    slack = 0
    if _is_convolutional(weight_only):
        slack, given = _CONVOLUTIONAL_SLACK_DB, {"smooth": None, **given}
    products, plain = forms.smoothed(scheme, given), forms.smoothed(weight_only.scheme, given)
    kinds = {it.name: it.kind for it in weight_only.layers}

    def is_harmed(name: str, floor: float) -> bool:
        if name not in products:
            return True
        limit = min(floor - slack, plain[name].snr_db - _LEAST_GAIN_DB)
        return kinds[name] != "embedding" and (floor == math.inf or products[name].snr_db < limit)

    before = None
    for floor in _FLOORS_DB:
        harmed = {name for name in plain if is_harmed(name, floor)}
        if harmed != before:
            chosen = {name: (plain if name in harmed else products)[name].recipe for name in plain}
            recipe = mixed(forms.recipes, chosen, "")
            yield _explained(recipe, {name: products.get(name) for name in harmed}, before is None)
        before = harmed


def _explained(recipe: Recipe, harmed: Mapping[str, Form | None], is_first: bool) -> Recipe:
    """`harmed` has the form that each layer with a float input would have had with an int8 one."""
    notes = {
        name: f"{form.snr_db:.0f} dB with an int8 input" if form else "its input can't be int8"
        for name, form in harmed.items()
    }
    layers = tuple(
        it if it.kind == "embedding" else dataclasses.replace(it, note=notes.get(it.name))
        for it in recipe.layers
    )
    products = [it for it in layers if it.reason is None and it.kind != "embedding"]
    with_int8 = sum(it.activations is not None for it in products)
    note = f"{with_int8} of {len(products)} products have int8 inputs."
    if any(it.note for it in products):
        cause = (
            "would add too much noise" if is_first else "failed the check on calibration examples"
        )
        note += f" The others keep float inputs, since int8 {cause}."
    if smoothed := sum(it.smooth is not None for it in products):
        note += f" Smoothing lowers the noise of {smoothed}."
    return dataclasses.replace(recipe, layers=layers, note=note)
