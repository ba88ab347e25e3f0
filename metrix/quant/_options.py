"""Reads the arguments that `quantize_model` and `tune` share, and refuses those that conflict."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from metrix._util import checks
from metrix._util.files import PathLike
from metrix.quant._calibration.observations import Observations
from metrix.quant._calibration.ranges import METHODS
from metrix.quant._calibration.statistics import Statistics
from metrix.quant._plan.plan import Plan
from metrix.quant._plan.recipe import Recipe
from metrix.quant._scheme import Scheme

AUTO = "auto"
Stored = TypeVar("Stored", Statistics, Plan)


def given_options(
    weights: object,
    activations: object,
    embeddings: object,
    block_size: object,
    symmetric: object,
    smooth: object,
    rounding: object,
) -> dict[str, Any]:
    """The arguments of `Scheme.of` that the user did not leave open."""
    given = {"weights": weights, "activations": activations, "embeddings": embeddings}
    given |= {"smooth": smooth, "rounding": rounding}
    given = {name: it for name, it in given.items() if not (isinstance(it, str) and it == AUTO)}
    given |= {} if block_size is None else {"block_size": block_size}
    return given | ({} if symmetric is False else {"symmetric": symmetric})


def patterns_of(ignore: str | Iterable[str]) -> tuple[str, ...]:
    is_many = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    patterns: tuple[Any, ...] = tuple(ignore) if is_many else (ignore,)
    if others := [each for each in patterns if not isinstance(each, str)]:
        raise TypeError(
            f"ignore takes layer names, globs, 'linear' or 'conv', as strings; got {others[0]!r}"
        )
    return patterns


def scheme_for(
    given: dict[str, Any], method: str | None, stats: Observations | None, plan: Recipe | None
) -> Scheme:
    """The scheme to follow, once the arguments are known to fit together."""
    planned: dict[str, Any] = plan.scheme.arguments() if plan else {}
    scheme = Scheme.of(**planned | given)
    checks.choice("method", method, (*METHODS, "dynamic", None))
    idle = None
    if plan:
        idle = None if method == plan.method else "the plan already has its ranges"
    elif scheme.activations is None:
        idle = "activations=None leaves the layers' inputs in float"
    elif stats is None and method != "dynamic":
        idle = "there are no stats to choose from"
    elif scheme.smooth is not None and method not in ("minmax", "dynamic"):
        idle = "the range of a smoothed input is that of its extremes"
    if idle and method:
        raise ValueError(f"method={method!r} would do nothing, since {idle}; leave it out")
    if plan:
        if stats and not stats.examples and not plan.scheme.needs_examples:
            raise ValueError(
                "stats would do nothing, since the plan already has its ranges, and statistics "
                "from a file hold no examples to check it on; leave them out"
            )
        own = (plan.scheme.for_layer(it.name) for it in plan.layers if it.reason is None)
        if any(Scheme.of(**each.arguments() | given) != each for each in own):
            options = ", ".join(f"{name}={value!r}" for name, value in given.items())
            made_with = "a scheme for each layer" if plan.scheme.exceptions else plan.scheme
            raise ValueError(f"the plan was made with {made_with}, so leave out {options}")
        scheme = plan.scheme
    if scheme.needs_examples and not (stats and stats.examples):
        raise ValueError(
            'rounding="gptq" needs calibration examples, which only stats that come straight from '
            "collect_statistics(model, batches) hold. To keep a model that was rounded so, use "
            "save_weights and load_weights"
        )
    if plan:
        return scheme
    if stats is None and (scheme.smooth is not None or scheme.rounding != "nearest"):
        option = f'rounding="{scheme.rounding}"' if scheme.smooth is None else "smooth="
        raise ValueError(f"{option} needs stats; get them from collect_statistics(model, batches)")
    is_dynamic = scheme.activations is not None and (stats is None or method == "dynamic")
    return dataclasses.replace(scheme, dynamic=is_dynamic)


def check_tables(recipe: Recipe, given: Mapping[str, Any]) -> None:
    if given.get("embeddings") is not None and not any(it.is_table for it in recipe.model.layers):
        raise ValueError(
            f'embeddings="{recipe.scheme.embeddings}" would do nothing, since the model has no '
            "embedding table; leave it out"
        )


def observations_of(stats: Statistics | PathLike | None) -> Observations | None:
    return None if stats is None else _loaded(stats, Statistics, "stats")._found


def recipe_of(plan: Plan | PathLike | None) -> Recipe | None:
    return None if plan is None else _loaded(plan, Plan, "plan")._recipe


def _loaded(given: Stored | PathLike, kind: type[Stored], name: str) -> Stored:
    """The argument `name` as an object of this `kind`, read from its file if it is a path."""
    if isinstance(given, str | os.PathLike):
        return kind.load(given)
    if isinstance(given, kind):
        return given
    raise TypeError(
        f"{name} must be a {kind.__name__} or the path of its file; got a {type(given).__name__}"
    )
