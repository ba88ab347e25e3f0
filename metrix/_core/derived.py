"""A value that is worked out from other members' values when they are read."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from metrix._core.base import EvalMetric, Reading
from metrix._statistics.estimates import Estimate, derived_estimates, with_groups
from metrix._util import checks
from metrix._util.typing import ArrayLike, Value


def derived(function: Callable[..., Value], *, higher_is_better: bool | None = None) -> EvalMetric:
    """Make a member of a `Collection` whose value is a function of other members' values.

    It keeps nothing. It is worked out on each read, from the window's values or the epoch's.

    The function runs on the host, and gives a number or an array. It also runs before any row, on
    NaN for a mean and 0 for a sum, so prefer `np.log` to `math.log`. A checkpoint holds no code, so
    load one with `like=`. To pickle the collection, use a named function in place of a lambda.

    >>> import metrix
    >>> metrics = metrix.Collection(
    ...     nll=metrix.Mean(), perplexity=derived(lambda nll: math.exp(nll))
    ... )
    >>> metrics.update(nll=[0.0, 0.0])
    >>> metrics.result()
    {'nll': 0.0, 'perplexity': 1.0}

    Args:
        function: its parameters are named after the members that it reads. Those that are derived
            themselves must come before it. A member whose `finalize` gives a dict is passed as one.
            A result that overflows reads as infinite.
        higher_is_better: which way is good, for early stopping and for verdicts.

    Returns:
        The member.

    Raises:
        TypeError: if `function` is not a function with named parameters.
    """
    return Derived(function, higher_is_better)


class Derived(EvalMetric):
    """What `derived` makes."""

    _is_built_in = True
    _is_derived = True

    def __init__(self, function: Callable[..., Value], higher_is_better: bool | None) -> None:
        parameters = inspect.signature(function).parameters.values() if callable(function) else ()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if not named:
            raise TypeError(
                "derived takes a function whose parameters are named after members, as in "
                f"lambda nll: math.exp(nll); got {function!r}"
            )
        self._function, self._parameters = function, named
        self.higher_is_better = checks.choice(
            "higher_is_better", higher_is_better, (True, False, None)
        )
        super().__init__(getattr(function, "__name__", "derived"))

    def _join(self, members: Sequence[EvalMetric]) -> None:
        usable = [m for m in members if not m._is_derived or m in members[: members.index(self)]]
        known = {name: member for member in usable for name in self._names_in(member)}
        sources = {each.name: known[each.name] for each in self._parameters if each.name in known}
        for each in self._parameters:
            if each.name not in known and (each.default is each.empty or not sources):
                raise ValueError(
                    f"{self.name} is derived from {each.name}, but the values that it can read are "
                    f"{list(known)}; name its parameters after those"
                )
        self._sources = sources

    def _names_in(self, member: EvalMetric) -> list[str]:
        """The names by which the function's parameters can ask for a member."""
        return member._value_names()

    def clone(self) -> Self:
        twin = self._shallow_copy()
        for name in ("_sources", "_collection_key"):
            vars(twin).pop(name, None)
        return twin

    def _derive(self, values: Mapping[str, Value]) -> list[tuple[str, Any]]:
        if not self._sources:
            raise TypeError(f"{self.name} is derived from other members; put it in a Collection")
        try:
            with np.errstate(all="ignore"):  # NumPy's numbers divide by zero without raising.
                value = self._function(**{n: _argument(n, values) for n in self._sources})
            return [(self.name, value if np.ndim(value) else float(value))]
        except OverflowError:
            return [(self.name, math.inf)]
        except Exception as error:
            given = ", ".join(f"{name}={_argument(name, values)}" for name in self._sources)
            error.add_note(f"{self.name} must give a number or an array; it was given {given}")
            raise

    def update(self, labels: ArrayLike, preds: ArrayLike) -> None:
        """It reads no rows."""

    def get(self) -> Reading:
        sources = self._sources.values()
        return self._reading(dict(pair for m in sources for pair in m.get_name_value()))

    def get_global(self) -> Reading:
        sources = self._sources.values()
        return self._reading(dict(pair for m in sources for pair in m.get_global_name_value()))

    def _reading(self, values: Mapping[str, Value]) -> Reading:
        names, found = map(list, zip(*self._derive(values), strict=True))
        return (names, found) if names[1:] else (names[0], found[0])


def with_derived_estimates(
    members: Sequence[EvalMetric], found: dict[int, dict[str, Estimate]]
) -> dict[str, Estimate]:
    """All members' estimates in order, given those of each that has rows, under its `id`."""
    for member in (each for each in members if each._is_derived):
        sources = {k: x for each in member._sources.values() for k, x in found[id(each)].items()}
        if len({len(each.weights) for each in sources.values()}) > 1:
            raise ValueError(
                f"{member.name} is derived from members with different numbers of folds; put one "
                "Bootstrap around the whole Collection, after adding them all"
            )
        found[id(member)] = with_groups(
            derived_estimates(member._derive, sources), member.higher_is_better
        )
    return {name: each for member in members for name, each in found[id(member)].items()}


def _argument(name: str, values: Mapping[str, Value]) -> object:
    if name in values:
        return np.asarray(values[name])[()]
    own = [key for key in values if key.startswith(f"{name}/")]
    return {key.removeprefix(f"{name}/"): _argument(key, values) for key in own}
