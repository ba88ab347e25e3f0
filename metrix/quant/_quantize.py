"""`quantize_model` and `load_weights`, the two ways to get a quantized model."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence

from jax.typing import DTypeLike

from metrix._data.batch import Batch
from metrix._models import ModelInputs, ModelLike
from metrix._scoring.layers import FirstExamples
from metrix._util import checks, progress
from metrix._util.files import PathLike
from metrix._util.text import listing
from metrix.quant._backends import as_quantizable
from metrix.quant._calibration.observations import EXAMPLES_TO_CHECK
from metrix.quant._calibration.statistics import Statistics
from metrix.quant._matching import OtherModelError, difference, sample_difference
from metrix.quant._model import Planned, QuantizedModel, packed_weights
from metrix.quant._options import (
    AUTO,
    check_tables,
    given_options,
    observations_of,
    patterns_of,
    recipe_of,
    scheme_for,
)
from metrix.quant._plan.plan import Plan
from metrix.quant._plan.planning import make_recipe, replay
from metrix.quant._plan.recipe import Recipe
from metrix.quant._quantizable import InputsNeededError, Quantizable
from metrix.quant._scheme import Scheme
from metrix.quant._search.check import Check
from metrix.quant._search.defaults import WITHOUT_STATISTICS, default_recipes, is_good
from metrix.quant._search.forms import LayerForms


def quantize_model(
    model: ModelLike,
    stats: Statistics | PathLike | None = None,
    *,
    weights: DTypeLike = AUTO,
    activations: DTypeLike | None = AUTO,
    embeddings: DTypeLike | None = AUTO,
    block_size: int | None = None,
    symmetric: bool = False,
    smooth: float | str | None = AUTO,
    rounding: str = AUTO,
    method: str | None = None,
    ignore: str | Iterable[str] = (),
    plan: Plan | PathLike | None = None,
    provider: str | None = None,
    check: bool = True,
) -> QuantizedModel:
    """Make a copy of `model` whose matrix products and convolutions have quantized weights.

    Without `stats`, the weights and the embedding tables become int8, and the layers' inputs stay
    in float. With `stats`, the inputs become int8 too, smoothed where that helps, except in the
    layers that this would ruin. Print the result to see what was chosen, and why. An option that
    you name holds for every layer.

    Args:
        model: a JAX callable or the path of an ONNX file. It is not changed.
        stats: statistics or their file, for fixed input ranges. Without them, a JAX model's layers
            are known once the result has had its first batch.
        weights: "int8", which "auto" means, "uint8", "int4", "uint4", "float8_e4m3fn" or
            "float8_e5m2". The unsigned formats have zero points, and the others are symmetric.
        activations: the format of every layer's input: "int8", "float8_e4m3fn", "float8_e5m2", or
            None for float. Without `stats`, quantized inputs find their ranges as the model runs.
        embeddings: the format of embedding tables, or None to leave them in float. "auto" means
            that of `weights`, or None if you ask for quantized inputs by `activations` or `method`.
            A table that is also a layer's weight is always quantized with that layer.
        block_size: how many weights along a layer's summed axis share a scale. The last block may
            be short. By default, each output channel has one scale.
        symmetric: whether to centre the inputs' ranges on zero, so that all zero points are 0.
        smooth: SmoothQuant's migration strength, from 0 to 1, or None for no smoothing. It needs
            `stats`. Fixed ranges then hold every smoothed value, as with `method="minmax"`.
            "auto" chooses for each layer, unless you name `activations` or `method`.
        rounding: "nearest"; "bias_corrected" to keep the mean of each layer's outputs, which needs
            `stats`; or "gptq" for the least error on the calibration examples, which needs `stats`
            straight from `collect_statistics`, and not from a file. "auto" means "nearest", but
            where metrix chooses for each layer, a convolutional network has its bias corrected.
        method: how `Statistics.range` chooses the ranges, which is "percentile" by default, or
            "dynamic" for ranges that are found as the model runs. It implies int8 inputs.
        ignore: layers to leave in float, by name, glob, or type ("linear", "conv", "embedding").
        plan: an earlier result's `plan`, or its file. It sets the formats, ranges and precisions.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
        check: whether to compare the result with `model`, on a few calibration examples or else on
            its first batch. On those examples, a poor result has more inputs left in float, if
            that was left open. If it is still ruined, a `RuntimeWarning` names the worst layers and
            the option most likely to help. A model that is rebuilt from a plan is not checked.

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
    given = given_options(weights, activations, embeddings, block_size, symmetric, smooth, rounding)
    found, recipe, ignore = observations_of(stats), recipe_of(plan), patterns_of(ignore)
    # The user has left the format of the layers' inputs open, so metrix chooses it.
    is_open = not (recipe or method or "activations" in given or (symmetric and not found))
    # Int8 inputs are then tried beside this scheme, which is the one to fall back on.
    weight_only = {"activations": None, "symmetric": False} if is_open else {}
    scheme = scheme_for(given | weight_only, method, found, recipe)
    source, kept = source.with_scheme(scheme), found.examples if found else ()

    def recipes(inputs: ModelInputs) -> Iterator[Recipe]:
        if recipe:
            yield replay(source, recipe, ignore, inputs, "plan is")
            return
        made = make_recipe(source, found, method or "percentile", ignore, inputs)
        check_tables(made, given)
        if is_open and found:
            yield from default_recipes(LayerForms(source, found, ignore, inputs), made, given)
        else:
            is_plain = is_open and scheme == Scheme.of(activations=None)
            yield dataclasses.replace(made, note=WITHOUT_STATISTICS if is_plain else None)

    planned = Planned(source, lambda inputs: next(recipes(inputs)), kept)
    # Planning now raises errors early. A JAX model whose inputs are unknown waits for a call.
    with progress.shown(sys.stderr.isatty()), contextlib.suppress(InputsNeededError):
        if checks.flag("check", check) and kept:
            planned = _first_good(source, recipes(None), kept)
        planned.build()
    return QuantizedModel(planned, checks_first_call=check and not kept and plan is None)


def _first_good(
    source: Quantizable, recipes: Iterator[Recipe], examples: Sequence[Batch]
) -> Planned:
    """The first model that stays close to `source` on a few examples, or else the last."""
    sample, check = FirstExamples(EXAMPLES_TO_CHECK).fill(examples), None
    for recipe in recipes:
        # The float model runs only once the first recipe has shown that the statistics fit it.
        check = check or Check(
            source, sample.batches, f"{sample.num_examples} calibration examples"
        )
        planned = Planned.of(source, recipe, examples)
        finding = check.measure(planned)
        planned.check_summary = finding.summary
        if is_good(finding, recipe):
            break
    assert check is not None
    check.warn_of_ruin(finding, recipe)
    return planned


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
    source = source.with_scheme(saved.recipe.scheme)

    def planner(inputs: ModelInputs) -> Recipe:
        recipe = replay(source, saved.recipe, (), inputs, f"weights in {path} are")
        parameters = source.parameters(recipe.model.inputs)
        # A table is both a parameter and a layer, and is named once.
        arrays = {it.name: it for it in (*parameters, *source.layers(recipe.model.inputs))}.values()
        mismatch = difference(saved.parameters, parameters)
        if mismatch := mismatch or sample_difference(saved.samples, arrays):
            raise OtherModelError(f"the weights in {path} are of another model: {mismatch}")
        return recipe

    planned = Planned(source, planner, packed=saved.arrays)
    with contextlib.suppress(InputsNeededError):
        # This also puts the weights on the device, so that any that don't fit are refused now.
        if missing := packed_weights(planned.build()[1]).keys() - saved.arrays.keys():
            raise ValueError(f"{path} lacks {listing(sorted(missing))}; save the weights again")
    return QuantizedModel(planned)
