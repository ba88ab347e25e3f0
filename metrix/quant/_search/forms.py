"""The forms that a model's layers can take, each with the error that it would add."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from metrix._data.batch import Batch
from metrix._models import ModelInputs
from metrix._util import progress
from metrix.quant._calibration.observations import Observations
from metrix.quant._plan.planning import make_recipe
from metrix.quant._plan.recipe import Recipe
from metrix.quant._quantizable import Quantizable
from metrix.quant._scheme import Scheme
from metrix.quant._search.errors import LocalErrors

# Smoothing adds a step to the model, so it has to halve a layer's noise, and that has to matter.
_LEAST_GAIN_DB, _CLEAN_DB = 3, 40


class LayerForm(NamedTuple):
    """A layer as `recipe` has it, and the signal-to-noise ratio of its output."""

    recipe: Recipe
    snr_db: float


@dataclasses.dataclass
class LayerForms:
    """Plans the whole model under one scheme after another. `mixed` then picks among the recipes.

    Attributes:
        batch: the rows of the layers' inputs come from this, or else from the statistics.
        recipes: all that were made so far.
    """

    source: Quantizable
    found: Observations
    ignore: Sequence[str]
    inputs: ModelInputs
    method: str = "percentile"
    batch: Batch | None = None
    recipes: list[Recipe] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def errors(self) -> LocalErrors:
        if self.batch is None:
            return LocalErrors.from_statistics(self.source, self.found)
        return LocalErrors.on_batch(self.source, self.batch)

    def under(self, scheme: Scheme) -> dict[str, LayerForm]:
        """Each layer that can follow `scheme`. Those that share a weight get their worst ratio."""
        try:
            source = self.source.with_scheme(scheme)
            recipe = make_recipe(source, self.found, self.method, self.ignore, self.inputs)
        except ValueError:  # The backend or the model's shapes rule this scheme out.
            return {}
        inputs = scheme.activations or "float"
        smoothed = "" if scheme.smooth is None else f", smoothed by {scheme.smooth}"
        progress.step(f"simulating {scheme.weights} weights with {inputs} inputs{smoothed}")
        self.recipes.append(recipe)
        layers = recipe.model.layers
        found = self.errors.by_layer(layers, scheme, recipe.ranges, recipe.smoothing)
        return {
            name: LayerForm(recipe, min(found.get(it, math.inf) for it in self.sharers(name)))
            for name in (it.name for it in recipe.layers if it.reason is None)
        }

    def smoothed(self, scheme: Scheme, given: Mapping[str, Any]) -> dict[str, LayerForm]:
        """As `under`, with products smoothed where that helps, unless `given` settles that."""
        plain = self.under(scheme)
        best = dict(plain)
        kinds = {it.name: it.kind for it in self.found.model.layers}
        noisy = [it for it in plain if kinds.get(it) == "linear" and plain[it].snr_db < _CLEAN_DB]
        for strength in _strengths(scheme) if noisy and "smooth" not in given else ():
            forms = self.under(dataclasses.replace(scheme, smooth=strength))
            for name in forms.keys() & noisy:
                if forms[name].snr_db > max(best[name].snr_db, plain[name].snr_db + _LEAST_GAIN_DB):
                    best |= dict.fromkeys(plain.keys() & self.sharers(name), forms[name])
        return best

    def sharers(self, name: str) -> Sequence[str]:
        return self.errors.weight(name).sharers


def _strengths(scheme: Scheme) -> tuple[float, ...]:
    # A fixed range must hold the largest token of all, so more may have to move into the weights.
    return (0.5, 0.8) if scheme.activations and not scheme.dynamic else (0.5,)
