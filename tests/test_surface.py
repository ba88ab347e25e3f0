"""What is public stays so, and imports point one way."""

import ast
import contextlib
import importlib
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

import metrix
from metrix._cli import main
from metrix._models import Model
from metrix._scoring._verdict import Difference, Verdict
from metrix.accumulators import Accumulator
from metrix.quant import Plan, Statistics
from metrix.quant._quantized_model import QuantizedModel

PINNED = Path(__file__).parent / "fixtures" / "surface.txt"
PACKAGES = ["", ".accumulators", ".callbacks", ".inputs", ".quant", ".testing"]
LAYERS = ["__main__", "_cli", "testing", "callbacks", "quant", "_scoring", "_models", "_plot"]
LAYERS += ["_metrics", "_core", "inputs", "accumulators", "_kernels", "_trees", "_files", "_extras"]
RETURNED = [QuantizedModel, Difference, Verdict]
# What an object is built of is not promised, nor are the constructors of results.
UNPROMISED = {"limbs", "centre", "squares", "products", "low", "high", "total", "inputs"}
RESULTS = (*RETURNED, Accumulator, Plan, Statistics, metrix.Report, metrix.Score)
SOURCE = Path(metrix.__file__).parent


def arguments(function):
    signature = inspect.signature(function)
    kept = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(kept)))


def surface():
    for package in PACKAGES:
        module = importlib.import_module(f"metrix{package}")
        for name in module.__all__:
            yield from describe(f"metrix{package}.{name}", getattr(module, name))
    for cls in RETURNED:
        yield from describe(cls.__name__, cls)
    for command in ("demo", "score", "calibrate", "quantize", "compare"):
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            main([command, "--help"])
        flags = sorted(set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", shown.getvalue(), re.M)))
        yield from (f"$ metrix {command} {flag}" for flag in flags)


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (arguments(value) if callable(value) else "")
        return
    own = [c for c in value.__mro__ if c.__module__.startswith("metrix") and c is not Model]
    makers = [vars(c)[m] for c in own for m in ("__init__", "__new__") if m in vars(c)]
    yield name + (arguments(makers[0]) if makers and not issubclass(value, RESULTS) else "")
    shown_apart = (
        set() if value is metrix.EvalMetric else {metrix.EvalMetric, metrix.Metric} - {value}
    )
    inherited = {member for c in shown_apart & set(own) for member in vars(c)}
    members = {member for c in own for member in (*vars(c), *inspect.get_annotations(c))}
    for member in sorted(members - (set() if value is metrix.Metric else inherited)):
        is_promised = member not in UNPROMISED or value in (metrix.Metric, metrix.Batch)
        if is_promised and not member.startswith("_"):
            found = getattr(value, member, None)
            yield f"{name}.{member}{arguments(found) if inspect.isroutine(found) else ''}"


def test_the_public_surface_is_the_pinned_one():
    """After adding to it on purpose, run this file as a script. Never remove or change a line."""
    assert list(surface()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = [*SOURCE.glob(f"{layer}/**/*.py"), *SOURCE.glob(f"{layer}.py")]
    imported = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.ImportFrom):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
    used = {name.split(".")[1] for name in imported if name.startswith("metrix.")}
    assert paths
    assert used & set(LAYERS[: LAYERS.index(layer)]) == set()


def test_importing_needs_only_jax_and_numpy_and_starts_no_backend():
    code = """
import sys, jax
before = set(sys.modules), dict(jax.config.values)
import metrix
metrix.create(["acc", "auroc"])
assert dict(jax.config.values) == before[1]
new = {name.split(".")[0] for name in set(sys.modules) - before[0]} - sys.stdlib_module_names
assert new <= {"metrix", "jax", "jaxlib", "numpy"}, new
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
