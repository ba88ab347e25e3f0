"""The names that the user docs show keep working. No others are promised."""

import contextlib
import importlib
import inspect
import os
import re
import typing
from pathlib import Path

import metrix
from metrix._cli import flags
from metrix._core import registry
from metrix._metrics.classification.confidence import ReliabilityCurve
from metrix._metrics.classification.curves import (
    PrecisionRecallCurve,
    PrecisionRecallPoint,
    RocCurve,
    RocPoint,
)
from metrix._scoring.report.report import Pair
from metrix.accumulators import Accumulator, Weights
from metrix.inputs._base import Inputs, Rows
from metrix.quant import LayerPlan, Plan, QuantizedModel, Statistics
from metrix.quant._calibration.statistics import Counts

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests" / "fixtures" / "surface.txt"
PACKAGES = ["", ".accumulators", ".callbacks", ".inputs", ".quant", ".testing"]
PACKAGES += [".integrations.keras", ".integrations.lightning", ".integrations.transformers"]
TUPLES = [
    Counts,
    Pair,
    PrecisionRecallCurve,
    PrecisionRecallPoint,
    ReliabilityCurve,
    RocCurve,
    RocPoint,
]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
# What a page says of a file's format names no attribute.
TEXTS = (page.read_text() for page in PAGES if page.name != "architecture.md")
GUIDES = "".join(text.partition("\n## Format")[0] for text in TEXTS)
# The docs show these being read, and never being made.
RESULTS = (Accumulator, Rows, LayerPlan, Plan, QuantizedModel, Statistics)
RESULTS += (metrix.Comparison, metrix.Difference, metrix.Report, metrix.Score, metrix.Verdict)


def arguments(function):
    """Its signature without types, and with the names that `**options` stands for."""
    kept, options = [], []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            options = sorted(typing.get_args(each.annotation)[0].__annotations__)
        if each.name != "self" and not each.name.startswith("_"):
            kept.append(each.replace(annotation=each.empty))
    text = re.sub(r" at 0x\w+", "", str(inspect.Signature(kept)))
    return text.replace("**options", f"**{{{', '.join(options)}}}")


def surface():
    for package in PACKAGES:
        module = importlib.import_module(f"metrix{package}")
        for name in module.__all__:
            yield from describe(f"metrix{package}.{name}", getattr(module, name))
    for cls in TUPLES:
        yield f"returned: ({', '.join(cls._fields)})"
    for name, cls in sorted(registry._classes.items()):
        if "_is_built_in" in vars(cls):  # Docstrings' examples register classes too.
            yield f"create({name!r}) is {cls.__name__}"
    for command, parser in flags.parsers()[1].items():
        for action in parser._actions:
            if action.dest != "help":
                name = action.option_strings[-1] if action.option_strings else action.metavar
                yield f"$ metrix {command} {name} (default {action.default})"


def is_shown(member, cls, bases):
    """Whether a guide shows it, or the reference does, which is built from the docstrings."""
    if issubclass(cls, Inputs | Rows | Weights):  # Their other members are for metrix's own use.
        return f" {member}: " in cls.__doc__ or f"weights.{member}(" in GUIDES
    described = (vars(base).get(member) for base in bases)
    if any(hasattr(each, "__get__") and each.__doc__ for each in described):
        return True
    docstrings = "".join(base.__doc__ or "" for base in bases)
    # A metric's arguments are named in prose too, which doesn't promise them as attributes.
    if issubclass(cls, metrix.EvalMetric) and member in inspect.signature(cls.__init__).parameters:
        return bool(re.search(rf"[\w)](?<!jax.nn)\.{member}\b", GUIDES + docstrings))
    return bool(re.search(rf"[.`]{member}\b|\n +{member}: ", GUIDES + docstrings))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (arguments(value) if callable(value) else "")
        return
    own = [c for c in value.__mro__ if c.__module__.startswith("metrix")]
    makers = [vars(c)[m] for c in own for m in ("__init__", "__new__") if m in vars(c)]
    yield name + (arguments(makers[0]) if makers and not issubclass(value, RESULTS) else "")
    members = {member for c in own for member in (*vars(c), *inspect.get_annotations(c))}
    if issubclass(value, metrix.EvalMetric):
        made = metrix.Mean() if value is metrix.Metric else None
        with contextlib.suppress(TypeError):  # Some need arguments.
            made = value("name") if value is metrix.EvalMetric else value()
            yield f"{name}: named {made.name!r}, higher_is_better={made.higher_is_better}"
        members |= set(vars(made or value))
        if value not in (metrix.EvalMetric, metrix.Metric):
            base = metrix.Mean() if issubclass(value, metrix.Metric) else metrix.EvalMetric("name")
            members -= set(dir(base))
    for member in sorted(members):
        if not member.startswith("_") and is_shown(member, value, own):
            found = getattr(value, member, None)
            is_method = inspect.isfunction(found) or inspect.ismethod(found)
            yield f"{name}.{member}{arguments(found) if is_method else ''}"


def test_the_public_surface_is_the_pinned_one():
    """Run this file as a script after adding to it. A line that changes needs an upgrade step."""
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    os.environ["KERAS_BACKEND"] = "jax"
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
