"""The distance between the distributions of two streams of features, as in FID."""

import dataclasses
import itertools
import math

import jax
import numpy as np

from metrix._core.metric import Metric
from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._engine.convert import as_array, is_array_list
from metrix._engine.placement import partitioned_by_compiler
from metrix._kernels import wide
from metrix._util.arrays import namespace
from metrix._util.typing import AnyArray, ArrayLike, Floats, Totals, Value
from metrix.accumulators._covariances import Covariances
from metrix.accumulators._moments import too_light
from metrix.inputs import PairRows, Pairs
from metrix.inputs._base import Encoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Features(Pairs):
    """Two batches of vectors that need not be equally long.

    The shorter is padded, and each vector gains a last entry that is 1, or 0 for the padding.
    """

    num_features: int
    axis: int = -1

    @property
    def encoder(self) -> Encoder:
        return self._encode

    def _encode(self, real: ArrayLike, generated: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
        sides = [side for side in (real, generated) if side is not None]
        if sides and all(is_array_list(side) and side[0].ndim > 1 for side in sides):
            batches = itertools.zip_longest(real or (), generated or ())
            firsts, seconds = zip(*itertools.starmap(self._encode, batches), strict=True)
            return list(firsts), list(seconds)
        both = self._checked(real, "real"), self._checked(generated, "generated")
        first, second = (_marked(x, max(map(len, both))) for x in both)
        return first, second

    def _checked(self, given: ArrayLike, side: str) -> AnyArray:
        features = as_array([] if given is None else given, f"the {side} features")
        if features.shape == (0,):
            return np.zeros((0, self.num_features), np.float32)
        if features.shape[1:] != (self.num_features,):
            raise ValueError(
                f"the {side} features are {features.shape}, not (rows, {self.num_features}); "
                "pass what a network such as Inception makes of the pictures, and its num_features"
            )
        return features


def _marked(features: AnyArray, rows: int) -> AnyArray:
    xp = namespace(features)

    def mark(given: AnyArray) -> AnyArray:
        marked = xp.pad(given, [(0, 0), (0, 1)], constant_values=1)
        return marked if rows == len(given) else xp.pad(marked, [(0, rows - len(given)), (0, 0)])

    return mark(features) if rows == len(features) else partitioned_by_compiler(mark, features)


@built_in("fid")
@declared(without=["ignore_label"])
class FrechetDistance(Metric):
    """The squared Fréchet distance between Gaussians fitted to real and to generated features.

    With Inception's 2,048 features of each picture, this is FID. `update(real, generated)` takes
    batches of any two lengths, and either may be None. A mask, a weight or a group applies to both
    vectors of a row. Covariances are those of a sample, so each side needs two rows or more.

    A weight counts as that many rows.

    >>> metric = FrechetDistance(num_features=1)
    >>> metric.update([[0.0], [2.0]], None)
    >>> metric.update(None, [[3.0], [5.0]])
    >>> metric.get()
    ('frechet_distance', 9.0)

    Args:
        num_features: the length of a vector. The state takes 24 bytes times its square.
    """

    inputs = Features(num_features=1)
    default_name = "frechet_distance"
    higher_is_better = False
    value_range = (0, math.inf)
    _ways_to_shrink = "use fewer features"
    num_features: int = setting(least=1)

    def empty(self) -> Totals:
        return dict.fromkeys(("real", "generated"), Covariances.empty(self.inputs.num_features))

    def summarize(self, rows: PairRows) -> Totals:
        def one_side(marked: wide.Numbers) -> Covariances:
            weights = rows.weights.where(wide.float32(marked)[:, -1] == 1)
            return Covariances.of(jax.tree.map(lambda x: x[:, :-1], marked), weights)

        return {"real": one_side(rows.exact_labels), "generated": one_side(rows.exact_preds)}

    def finalize(self, state: Totals) -> Value:
        sides = state["real"], state["generated"]
        freedom = [side.moments.weight.value - 1 for side in sides]
        a, b = (side.products.value / n for side, n in zip(sides, freedom, strict=True))
        if min(freedom) <= 0 or not np.isfinite(a + b).all():
            return np.nan
        gap = sides[0].moments.mean - sides[1].moments.mean
        # These singular values add up to the trace of sqrt(ab), and unlike it, are never complex.
        shared = np.linalg.svd(_root(a).T @ _root(b), compute_uv=False).sum()
        return max(float(gap @ gap + a.trace() + b.trace() - 2 * shared), 0.0)

    def _objection(self, state: Totals) -> str | None:
        return too_light(state["real"].moments, 1) or too_light(state["generated"].moments, 1)


def _root(covariance: Floats) -> Floats:
    """A matrix `r` with `r @ r.T == covariance`."""
    values, vectors = np.linalg.eigh((covariance + covariance.T) / 2)
    # A root would magnify rounding errors, whose size the negative eigenvalues show.
    is_real = values > 2 * max(-values[0], 0)
    return np.asarray(vectors[:, is_real] * np.sqrt(values[is_real]))
