"""Score intervals for shares of independent examples, each of which is right or wrong."""

import dataclasses
import math
from types import ModuleType

LEVEL = 0.95


@dataclasses.dataclass(frozen=True)
class Flips:
    """Of `rows` independent rows, how many only the baseline and only the candidate got right."""

    lost: int
    won: int
    rows: int
    bounds = (-1.0, 1.0)

    def interval(self, growth: float = 1, level: float = LEVEL) -> tuple[float, float]:
        """Tango's (1998) score interval, on `growth` times as many rows like these."""
        lost, won, rows = self.lost / self.rows, self.won / self.rows, self.rows * growth
        pull = _squared_quantile(level) / rows
        return -_tango_upper(won, lost, pull), _tango_upper(lost, won, pull)

    def p_value(self) -> float:
        """McNemar's exact test, two-sided."""
        fewer, more = sorted((self.lost, self.won))
        return 1.0 if fewer == more else min(1.0, 2 * special().betainc(more, fewer + 1, 0.5))


def special() -> ModuleType:
    import scipy.special  # Importing it at the top would slow down `import metrix`.

    module: ModuleType = scipy.special
    return module


def _squared_quantile(level: float) -> float:
    return float(special().ndtri((1 + level) / 2) ** 2)


def _tango_upper(lost: float, won: float, pull: float) -> float:
    """By bisection, the largest difference that the score test accepts, given these shares."""

    def rejected(delta: float) -> bool:
        b, c = delta * (2 + lost - won) - lost - won, -lost * delta * (1 - delta)
        likeliest_lost = (math.sqrt(max(b * b - 8 * c, 0)) - b) / 4
        return (delta - (won - lost)) ** 2 > pull * (2 * likeliest_lost + delta * (1 - delta))

    low, high = won - lost, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if rejected(middle) else (middle, high)
    return high


@dataclasses.dataclass(frozen=True)
class Misses:
    """Of `rows` independent rows, how many the candidate answered otherwise than the baseline."""

    count: int
    rows: int
    bounds = (-1.0, 0.0)

    def interval(self, growth: float = 1, level: float = LEVEL) -> tuple[float, float]:
        """Wilson's interval for the change in agreement, on `growth` times as many such rows."""
        share, pull = self.count / self.rows, _squared_quantile(level) / (self.rows * growth)
        centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
        return -min((centre + reach) / (1 + pull), 1), -max((centre - reach) / (1 + pull), 0)

    def p_value(self) -> float:
        return 0.0 if self.count else 1.0
