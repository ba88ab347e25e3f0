"""Decides which layers run in int8, and with which ranges."""

from collections.abc import Iterable, Sequence

from metrix._models import Inputs, InputsNeededError, Layer, Model, shapes_of
from metrix.quant._matching import OtherModelError, difference, select
from metrix.quant._plan import LayerPlan, Plan
from metrix.quant._statistics import Statistics


def make_plan(
    model: Model, stats: Statistics | None, method: str, ignore: str | Iterable[str], inputs: Inputs
) -> Plan:
    """The plan with every layer in int8 that can be, less those in `ignore`."""
    if stats is None:
        layers = model.layers(inputs)
        choices = tuple(LayerPlan(it, None, it.obstacle) for it in layers)
        plan = Plan(choices, "dynamic", {}, shapes_of(inputs))
        return _apply_ignore(plan, layers, ignore)
    layers = _same_layers(model, inputs, stats._layers, stats._inputs, "statistics are")
    names = {layer.name for layer in layers}
    others = {name: stats._range_or_none(name, method) for name in stats._seen if name not in names}
    tensors = {name: bounds for name, bounds in others.items() if bounds}
    choices = tuple(_calibrated(layer, stats, method) for layer in layers)
    return _apply_ignore(Plan(choices, method, tensors, stats._inputs), layers, ignore)


def _calibrated(layer: Layer, stats: Statistics, method: str) -> LayerPlan:
    if layer.obstacle or layer.name not in stats._seen:
        return LayerPlan(layer, None, layer.obstacle or "it has no statistics")
    total, zeros, non_finite = stats.counts(layer.name)
    if not total:
        return LayerPlan(layer, None, "calibration never reached it")
    if zeros + non_finite == total:
        return LayerPlan(layer, None, "in calibration, its input was always zero or not finite")
    return LayerPlan(layer, stats.range(layer.name, method))


def replay_plan(model: Model, plan: Plan, ignore: str | Iterable[str], inputs: Inputs) -> Plan:
    """`plan`, once it is known to fit `model`, with the layers in `ignore` in float too."""
    recorded = [each._layer for each in plan.layers]
    layers = _same_layers(model, inputs, recorded, plan._inputs, "plan is")
    for layer in layers:
        if layer.obstacle and plan.precisions[layer.name] == "int8":
            raise ValueError(f"the plan has {layer.name!r} in int8, but {layer.obstacle}")
    return _apply_ignore(plan, layers, ignore)


def _same_layers(
    model: Model, inputs: Inputs, recorded: Sequence[Layer], recorded_inputs: Inputs, subject: str
) -> tuple[Layer, ...]:
    """The model's layers, once they are known to be those on record."""
    problem = f"the {subject} of another model: {{}}. Calibrate this model, with these weights"
    try:
        layers = model.layers(inputs)
    except InputsNeededError:
        if recorded_inputs is None:
            raise
        try:
            layers = model.layers(recorded_inputs)
        except Exception as error:
            cause = f"this one fails on inputs like that one's ({type(error).__name__}: {error})"
            raise OtherModelError(problem.format(cause)) from error
    if mismatch := difference(recorded, layers):
        raise OtherModelError(problem.format(mismatch))
    return layers


def _apply_ignore(plan: Plan, layers: tuple[Layer, ...], ignore: str | Iterable[str]) -> Plan:
    if not layers:
        raise ValueError(
            "there is no layer to quantize: the model has no matrix product or convolution with a "
            "weight. It must hold its weights, as in functools.partial(apply, params), and not "
            "take them among its inputs"
        )
    for name, pattern in select(layers, ignore).items():
        plan = plan._in_float([name], f"ignored by {pattern!r}")
    if "int8" not in plan.precisions.values():
        raise ValueError(f"no layer is left to quantize:\n{plan}")
    return plan
