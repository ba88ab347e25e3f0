"""Chooses each layer's form when there are statistics, and the user has left the inputs open."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from metrix.quant._kernels.formats import INT8
from metrix.quant._plan.recipe import Recipe, mixed
from metrix.quant._search.check import Finding
from metrix.quant._search.forms import LayerForm, LayerForms

WITHOUT_STATISTICS = (
    "Without statistics, only the weights are quantized, which is safe without data."
)

# A product keeps its float input if int8 would put its signal-to-noise ratio below the first of
# these. The later ones serve if the model then fails its check.
_FLOORS_DB = (32, 36, math.inf)
# In a convolutional network, noise averages out over the positions, and a float input costs much
# speed, since the values stay in 8 bits from layer to layer.
_CONVOLUTIONAL_FLOORS_DB = (12, 28, math.inf)
# A float input has to lower a layer's noise by this much to be worth having.
_LEAST_GAIN_DB = 1
# A text model's errors add up from token to token, so the default keeps it this far from ruin.
_TEXT_SEVERITY = 0.3


def is_good(finding: Finding, recipe: Recipe) -> bool:
    """Whether the default keeps this copy. It never keeps one that the check would warn of."""
    has_table = any(it.is_table for it in recipe.model.layers)
    return not finding.is_ruin and not (has_table and finding.severity > _TEXT_SEVERITY)


def default_recipes(
    forms: LayerForms, weight_only: Recipe, given: Mapping[str, Any]
) -> Iterator[Recipe]:
    """Recipes to check in turn, from the fastest to the one with every input in float."""
    kinds, fallback = {it.name: it.kind for it in weight_only.layers}, weight_only.scheme
    is_convolutional = 2 * [*kinds.values()].count("conv") >= len(kinds)
    if is_convolutional:
        # Pooling averages out noise but not a shift, and correcting that costs no speed.
        given = {"smooth": None, "rounding": "bias_corrected", **given}
        fallback = dataclasses.replace(fallback, rounding=given["rounding"])
    symmetric = given.get("symmetric", False)
    scheme = dataclasses.replace(fallback, activations=INT8, symmetric=symmetric)
    if symmetric:  # It is about int8 inputs, so a backend that can't have those must say so.
        forms.source.with_scheme(scheme)
    with_int8, with_float = forms.smoothed(scheme, given), forms.smoothed(fallback, given)

    def needs_float_input(name: str, floor: float) -> bool:
        if name not in with_int8:
            return True
        is_noisy = with_int8[name].snr_db < min(floor, with_float[name].snr_db - _LEAST_GAIN_DB)
        return kinds[name] != "embedding" and (floor == math.inf or is_noisy)

    cause = "would add too much noise" if with_int8 else "can't go with these weights"
    before = None
    for floor in _CONVOLUTIONAL_FLOORS_DB if is_convolutional else _FLOORS_DB:
        rejected = {it: with_int8.get(it) for it in with_float if needs_float_input(it, floor)}
        if rejected.keys() != before:
            chosen = {it: (with_float if it in rejected else with_int8)[it] for it in with_float}
            recipe = mixed(forms.recipes, {name: form.recipe for name, form in chosen.items()})
            yield _explained(recipe, rejected, cause)
        before, cause = rejected.keys(), "failed the check on calibration examples"


def _explained(recipe: Recipe, rejected: Mapping[str, LayerForm | None], cause: str) -> Recipe:
    """`rejected` has the form that each layer with a float input would have had in int8."""
    notes = {
        name: f"{form.snr_db:.0f} dB with an int8 input" if form else "its input can't be int8"
        for name, form in rejected.items()
    }
    layers = tuple(
        it if it.kind == "embedding" else dataclasses.replace(it, note=notes.get(it.name))
        for it in recipe.layers
    )
    products = [it for it in layers if it.reason is None and it.kind != "embedding"]
    with_int8 = sum(it.activations is not None for it in products)
    note = f"{with_int8} of {len(products)} products have int8 inputs."
    if any(it.note for it in products):
        note += f" The others keep float inputs, since int8 {cause}."
    if smoothed := sum(it.smooth is not None for it in products):
        note += f" Smoothing lowers the noise of {smoothed}."
    return dataclasses.replace(recipe, layers=layers, note=note)
