"""The mean of a loss that the model has already computed."""

from metrix._core.registry import register
from metrix._kernels import wide
from metrix._metrics.mean_of import MeanOf
from metrix.inputs import Values
from metrix.inputs._numbers import ValueRows


@register
class Loss(MeanOf):
    """The mean of all elements of the predictions. Labels may be None.

    >>> metric = Loss()
    >>> metric.update(None, [0.5, 1.5])
    >>> metric.get()
    ('loss', 1.0)
    """

    inputs = Values()
    higher_is_better = False

    def _per_row(self, rows: ValueRows) -> wide.Parts:
        return rows.exact_values
