"""Orders the mixes of a model's formats, from the smallest to the closest to float."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from metrix.quant._layers import Layer
from metrix.quant._plan.recipe import Recipe, mixed
from metrix.quant._search.forms import LayerForm, LayerForms

_FLOAT_BYTES = 4


class _Option(NamedTuple):
    """What a layer costs and how much noise it adds, as `recipe` has it or else in float."""

    cost: float
    noise: float
    recipe: Recipe | None


class Ladder:
    """Rung 0 has every layer in its cheapest form, and each later one steps one weight up.

    The steps are ordered by the noise that they save for each byte. The top rung lacks the last
    step to float, so that something is quantized.
    """

    def __init__(self, forms: LayerForms, choices: Sequence[Mapping[str, LayerForm]]) -> None:
        self._recipes = forms.recipes
        layers = [it for it in forms.recipes[0].model.layers if any(it.name in x for x in choices)]
        self._bottom: dict[str, Recipe | None] = {}
        steps = []
        for layer in layers:
            if layer.name in self._bottom:
                continue
            sharers = [it for it in layers if it.name in forms.sharers(layer.name)]
            # A table feeds every layer and the last layer gives the outputs, but any other layer
            # is one of many that add to them.
            is_outer = any(it.is_table or it is layers[-1] for it in sharers)
            importance = len(layers) if is_outer else 1
            own = [each[layer.name] for each in choices if layer.name in each]
            options = [
                _Option(_bytes(forms, layer, recipe), importance * 10 ** (-snr_db / 10), recipe)
                for recipe, snr_db in own
            ]
            at, names = min(options, key=lambda it: it[:2]), [it.name for it in sharers]
            self._bottom |= dict.fromkeys(names, at.recipe)
            most = max(_FLOAT_BYTES * math.prod(layer.shape), *(it.cost for it in options))
            in_float = _Option(most + 1, 0, None)
            steps += [(gain, names, to) for gain, to in _steps(at, [*options, in_float])]
        ranked = sorted(steps, key=lambda step: -step[0])
        self._steps = [dict.fromkeys(names, recipe) for _, names, recipe in ranked[:-1]]

    def __len__(self) -> int:
        return len(self._steps) + 1

    def recipe(self, rung: int, note: str) -> Recipe:
        chosen = dict(self._bottom)
        for step in self._steps[:rung]:
            chosen |= step
        in_float = [name for name, recipe in chosen.items() if recipe is None]
        first = self._recipes[0].in_float(in_float, "the search spent the budget on other layers")
        quantized = {name: recipe for name, recipe in chosen.items() if recipe}
        return mixed([first, *self._recipes], quantized, note)

    def search(self, passes: Callable[[int], bool], runs: int) -> None:
        """Close in on the lowest rung that `passes`, with at most `runs` calls of it."""
        low, high = 0, len(self)  # The answer lies from `low` to `high`, which stands for none.
        for run in range(runs):
            if low == high:
                return
            rung = (low + high) // 2 if run else 0
            if run == runs - 1 and high == len(self):
                rung = high - 1
            low, high = (low, rung) if passes(rung) else (rung + 1, high)


def _steps(at: _Option, options: Sequence[_Option]) -> Iterator[tuple[float, Recipe | None]]:
    """The way up from `at` to float, by the steps that save most noise for each byte."""
    while at.recipe is not None:
        gains = [
            ((at.noise - it.noise) / max(it.cost - at.cost, 1), it)
            for it in options
            if it.noise < at.noise or it.recipe is None
        ]
        gain, at = max(gains, key=lambda each: each[0])
        yield gain, at.recipe


def _bytes(forms: LayerForms, layer: Layer, recipe: Recipe) -> float:
    """The size of the layer's codes, scales and zero points."""
    terms: int = forms.errors.weight(layer.name).matrices.shape[1]
    format, block_size = layer.format(recipe.scheme), layer.block_size(recipe.scheme, terms)
    has_gptq = format.bits < 8 and recipe.scheme.rounding == "gptq" and layer.kind != "embedding"
    for_scale = forms.source.gptq_scale_bytes if has_gptq else _FLOAT_BYTES
    for_block = for_scale + (0 if format.is_signed else format.bits / 8)
    for_channel = terms * format.bits / 8 + math.ceil(terms / block_size) * for_block
    return math.prod(layer.shape) / terms * for_channel
