"""What a metric takes. Its choice here decides which shapes fit, which values are set aside, and
what the `rows` given to its `summarize` offer.
"""

from metrix.inputs._classes import Classes, ClassRows
from metrix.inputs._numbers import PairRows, Pairs, ValueRows, Values

__all__ = ["ClassRows", "Classes", "PairRows", "Pairs", "ValueRows", "Values"]
