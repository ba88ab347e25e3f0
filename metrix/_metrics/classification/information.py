"""How uncertain a model's distribution is, and how far it lies from another."""

import math

from jax import Array

from metrix._core.registry import built_in
from metrix._core.settings import declared, setting
from metrix._kernels import divergence
from metrix._metrics.mean_of import MeanOf
from metrix.inputs._distributions import DistributionRows, Distributions


@built_in()
@declared(without=["ignore_label"])
class Entropy(MeanOf):
    """The mean of `-sum(p log p)` over the classes, in nats. It reads no labels.

    >>> metric = Entropy()
    >>> metric.update(None, [[0.5, 0.5], [1.0, 0.0]])
    >>> round(metric.get()[1], 4)
    0.3466
    """

    inputs = Distributions(has_reference=False)
    value_range = (0, math.inf)
    _is_continuous = True
    axis: int = setting(default=-1)
    from_logits: bool = setting(default=False)

    def _per_row(self, rows: DistributionRows) -> Array:
        return divergence.entropy(rows.preds.table, rows.preds.top)


@built_in("kl_divergence")
@declared(without=["ignore_label"])
class KLDivergence(MeanOf):
    """The mean of `sum(p log(p / q))` over the classes, in nats.

    The labels are the reference's distribution `p`, and the predictions the model's `q`. It is
    infinite if the model rules out a class to which the reference gives more than about 1e-35.

    >>> metric = KLDivergence()
    >>> metric.update([[1.0, 0.0]], [[0.5, 0.5]])
    >>> round(metric.get()[1], 4)
    0.6931

    Args:
        from_logits: whether both are logits, and not probabilities.
    """

    inputs = Distributions(has_reference=True)
    default_name = "kl"  # A report has a "kl_divergence" of its own, between its two models.
    higher_is_better = False
    value_range = (0, math.inf)
    _is_continuous = True
    axis: int = setting(default=-1)
    from_logits: bool = setting(default=False)

    def _per_row(self, rows: DistributionRows) -> Array:
        p, q = rows.reference, rows.preds
        return divergence.kl_divergence(p.table, q.table, p.top, q.top)
