"""`quantize_model` and `load_weights`, the two ways to get a quantized model."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from typing import Any, TypeVar

from jax.typing import DTypeLike

from metrix._data.padding import position_mask
from metrix._models import ModelInputs, ModelLike
from metrix._scoring.layers import FirstExamples
from metrix._util import checks
from metrix._util.files import PathLike
from metrix._util.text import listing
from metrix.quant._backends import as_quantizable
from metrix.quant._calibration.observations import EXAMPLES_TO_CHECK, Observations
from metrix.quant._calibration.ranges import METHODS
from metrix.quant._calibration.statistics import Statistics
from metrix.quant._matching import OtherModelError, difference, sample_difference
from metrix.quant._model import Planned, QuantizedModel, packed_weights
from metrix.quant._plan.plan import Plan
from metrix.quant._plan.planning import make_recipe, replay
from metrix.quant._plan.recipe import Recipe
from metrix.quant._quantizable import Calibration, InputsNeededError, Quantizable
from metrix.quant._scheme import Scheme

Stored = TypeVar("Stored", Statistics, Plan)


class _Default(str):
    """Marks a default. A plan overrides it, but must agree with an argument that is given."""


_INT8, _AUTO, _NEAREST = map(_Default, ("int8", "auto", "nearest"))
_USUAL = Scheme().arguments()


def quantize_model(
    model: ModelLike,
    stats: Statistics | PathLike | None = None,
    *,
    weights: DTypeLike = _INT8,
    activations: DTypeLike | None = _INT8,
    embeddings: DTypeLike | None = _AUTO,
    block_size: int | None = None,
    symmetric: bool = False,
    smooth: float | None = None,
    rounding: str = _NEAREST,
    method: str | None = None,
    ignore: str | Iterable[str] = (),
    plan: Plan | PathLike | None = None,
    provider: str | None = None,
    check: bool = True,
) -> QuantizedModel:
    """Make a copy of `model` whose matrix products and convolutions have quantized weights.

    By default they run as int8 x int8 -> int32. A weight's codes are then `round(w / s)`, where
    `s = max|w| / 127` for each output channel, and an input's 256 codes span its range.

    Args:
        model: a JAX callable or the path of an ONNX file. It is not changed.
        stats: statistics or their file, for fixed input ranges. Without them each row finds its own
            range, and a JAX model's layers are known once the result has had its first batch.
        weights: "int8", "uint8", "int4", "uint4", "float8_e4m3fn" or "float8_e5m2". The unsigned
            formats have zero points, and the others are symmetric.
        activations: the format of the layers' inputs: "int8", "float8_e4m3fn" or "float8_e5m2".
            None leaves them in float, so that only the weights are quantized.
        embeddings: the format of embedding tables, or None to leave them in float. "auto" means
            that of `weights` if `activations` is None, and otherwise None. A table that is also a
            layer's weight is always quantized with that layer.
        block_size: how many weights along a layer's summed axis share a scale. The last block may
            be short. By default, each output channel has one scale.
        symmetric: whether to centre the inputs' ranges on zero, so that all zero points are 0.
        smooth: SmoothQuant's migration strength, from 0 to 1, or None for no smoothing. It needs
            `stats`. Fixed ranges then hold every smoothed value, as with `method="minmax"`.
        rounding: "nearest", or "gptq" to round for the least error on the calibration examples.
            That needs `stats` straight from `collect_statistics`, since a file holds no examples.
        method: how `Statistics.range` chooses the ranges, which is "percentile" by default, or
            "dynamic" for a range for each row even though there are `stats`.
        ignore: layers to leave in float, by name, glob, or type ("linear", "conv", "embedding").
        plan: an earlier result's `plan`, or its file. It sets the formats, ranges and precisions.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
        check: whether to compare the result with `model`, on a few calibration examples or else on
            its first batch. If it is ruined, a `RuntimeWarning` names the worst layers and the
            option most likely to help. A model that is rebuilt from a plan alone is not checked.

    Returns:
        The quantized model.

    Raises:
        TypeError: if `model` is a PyTorch module, is already quantized, or can't be traced by JAX.
        ValueError: if the options don't fit each other or the model, if `stats` or `plan` is of
            another model, if `ignore` matches no layer, if no layer is left to quantize, or if
            `provider` is not available.

    Example:
        >>> import numpy as np
        >>> from metrix import quant
        >>> params = {"hidden": np.eye(2, dtype="float32"), "head": np.ones((2, 1), "float32")}
        >>> def model(x):
        ...     return x @ params["hidden"] @ params["head"]
        >>> stats = quant.collect_statistics(model, [np.float32([[0, 1], [2, 3]])])
        >>> quant.quantize_model(model, stats, ignore="head").precisions
        {'hidden': 'int8', 'head': 'float32'}
    """
    source = as_quantizable(model, provider)
    options: dict[str, Any] = {
        "weights": weights,
        "activations": activations,
        "embeddings": embeddings,
        "rounding": rounding,
    }
    given = {name: value for name, value in options.items() if not isinstance(value, _Default)}
    extras = {"block_size": block_size, "symmetric": symmetric, "smooth": smooth}
    given |= {name: it for name, it in extras.items() if it is not _USUAL[name]}
    found, recipe = observations_of(stats), _recipe_of(plan)
    if isinstance(ignore, Iterable) and not isinstance(ignore, str):
        ignore = tuple(ignore)
    scheme, kept = _settled(given, method, found, recipe), found.examples if found else ()
    examples = [(it.inputs, position_mask(it)) for it in kept if scheme.rounding == "gptq"]
    names_tables = scheme.embeddings and str(embeddings) != "auto"

    def planner(source: Quantizable, inputs: ModelInputs) -> tuple[Recipe, Calibration]:
        if recipe is None:
            made = make_recipe(source, found, method or "percentile", ignore, inputs)
            if names_tables and not any(it.is_table for it in made.model.layers):
                raise ValueError(
                    f'embeddings="{scheme.embeddings}" would do nothing, since the model has no '
                    "embedding table; leave it out"
                )
        else:
            made = replay(source, recipe, ignore, inputs, "plan is")
        return made, Calibration(made.smoothing, examples)

    checks_first_call = checks.flag("check", check) and not kept and plan is None
    planned = Planned(source.with_scheme(scheme), planner)
    # Planning now raises errors early. A JAX model whose inputs are unknown waits for a call.
    with contextlib.suppress(InputsNeededError):
        planned.build()
        if check and kept:
            sample = FirstExamples(EXAMPLES_TO_CHECK).fill(kept)
            planned.check(sample.batches, f"{sample.num_examples} calibration examples")
    return QuantizedModel(planned, checks_first_call=checks_first_call)


def load_weights(model: ModelLike, path: PathLike) -> QuantizedModel:
    """Rebuild a quantized JAX model from the file that `QuantizedModel.save_weights` wrote.

    The result gives the same outputs as the model that was saved. It needs no calibration data, and
    takes the `safetensors` extra.

    Args:
        model: the float model that was quantized. It supplies the code, and the arrays that stay in
            float, such as biases.
        path: the file to read.

    Returns:
        The quantized model.

    Raises:
        TypeError: as for `quantize_model`.
        ValueError: if the file is of another model, damaged, of another kind, or from a newer
            metrix.

    Example:
        >>> import pathlib, tempfile
        >>> import numpy as np
        >>> weight, x = np.float32([[1, 0], [0, 2]]), np.float32([[3, 4]])
        >>> int4 = quantize_model(lambda x: x @ weight, weights="int4", activations=None)
        >>> int4(x).tolist()
        [[3.0, 8.0]]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     int4.save_weights(path := pathlib.Path(folder, "int4.safetensors"))
        ...     load_weights(lambda x: x @ weight, path)(x).tolist()
        [[3.0, 8.0]]
    """
    from metrix.quant._files import WeightsFile

    source, saved = as_quantizable(model), WeightsFile.read(path)

    def planner(source: Quantizable, inputs: ModelInputs) -> tuple[Recipe, Calibration]:
        recipe = replay(source, saved.recipe, (), inputs, f"weights in {path} are")
        parameters = source.parameters(recipe.model.inputs)
        # A table is both a parameter and a layer, and is named once.
        arrays = {it.name: it for it in (*parameters, *source.layers(recipe.model.inputs))}.values()
        mismatch = difference(saved.parameters, parameters)
        if mismatch := mismatch or sample_difference(saved.samples, arrays):
            raise OtherModelError(f"the weights in {path} are of another model: {mismatch}")
        return recipe, Calibration(recipe.smoothing, packed=saved.arrays)

    planned = Planned(source.with_scheme(saved.recipe.scheme), planner)
    with contextlib.suppress(InputsNeededError):
        # This also puts the weights on the device, so that any that don't fit are refused now.
        if missing := packed_weights(planned.build()[1]).keys() - saved.arrays.keys():
            raise ValueError(f"{path} lacks {listing(sorted(missing))}; save the weights again")
    return QuantizedModel(planned)


def _settled(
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
        if stats and not stats.examples and plan.scheme.rounding != "gptq":
            raise ValueError(
                "stats would do nothing, since the plan already has its ranges, and statistics "
                "from a file hold no examples to check it on; leave them out"
            )
        if scheme != plan.scheme:
            options = ", ".join(f"{name}={value!r}" for name, value in given.items())
            raise ValueError(f"the plan was made with {plan.scheme}, so leave out {options}")
        scheme = plan.scheme
    if scheme.rounding == "gptq" and not (stats and stats.examples):
        raise ValueError(
            'rounding="gptq" needs calibration examples, which only stats that come straight from '
            "collect_statistics(model, batches) hold. To keep a model that was rounded so, use "
            "save_weights and load_weights"
        )
    if plan:
        return scheme
    if scheme.smooth is not None and stats is None:
        raise ValueError("smooth= needs stats; get them from collect_statistics(model, batches)")
    is_dynamic = scheme.activations is not None and (stats is None or method == "dynamic")
    return dataclasses.replace(scheme, dynamic=is_dynamic)


def observations_of(stats: Statistics | PathLike | None) -> Observations | None:
    return None if stats is None else _loaded(stats, Statistics, "stats")._found


def _recipe_of(plan: Plan | PathLike | None) -> Recipe | None:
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
