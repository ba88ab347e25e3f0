"""Imports point one way, and the first one is light."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import metrix

SOURCE = Path(metrix.__file__).parent
LAYERS = ["__main__", "_cli", "integrations", "testing", "__init__", "callbacks", "quant"]
LAYERS += ["_scoring", "_models", "_data", "_plot", "_metrics", "_core", "_statistics", "_engine"]
LAYERS += ["inputs", "accumulators", "_kernels", "_util"]


def names_imported(source, package):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {f"{alias.name}." for alias in node.names}
    return {name for name in names if name.startswith("metrix.")}


def layers_imported(source, package):
    found = {name.split(".")[1] for name in names_imported(source, package)}
    return {name if name in LAYERS else "__init__" for name in found}


@pytest.mark.parametrize(
    ("line", "layer"),
    [
        ("from ..quant import Plan", "quant"),
        ("import metrix.quant._plan", "quant"),
        ("from metrix import score", "__init__"),
        ("import metrix", "__init__"),
    ],
)
def test_every_form_of_import_is_seen(line, layer):
    assert layers_imported(line, "metrix._scoring") == {layer}


def test_imports_point_down():
    upward = {}
    for path in SOURCE.rglob("*.py"):
        parts = path.relative_to(SOURCE).with_suffix("").parts
        imported = layers_imported(path.read_text(), ".".join(["metrix", *parts[:-1]]))
        if above := imported & set(LAYERS[: LAYERS.index(parts[0])]):
            upward["/".join(parts)] = above
    assert upward == {}


def test_no_file_is_part_of_an_import_cycle():
    """Imports inside functions and those for type checking count too."""
    imports = {}
    for path in SOURCE.rglob("*.py"):
        parts = path.relative_to(SOURCE.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        imports[module] = names_imported(path.read_text(), ".".join(parts[:-1]))
    graph = {
        module: {name if name in imports else name.rpartition(".")[0] for name in names}
        for module, names in imports.items()
    }
    assert "metrix._core.base" in graph["metrix._core.metric"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises, and names the cycle.


def test_importing_needs_only_jax_and_numpy_and_starts_no_backend():
    code = """
import sys, jax
before = set(sys.modules), dict(jax.config.values)
import metrix
metrix.create(["acc", "auroc"])
assert not {"metrix._models", "metrix._scoring"} & set(sys.modules)
assert "score" in dir(metrix) and not hasattr(metrix, "scores")
from metrix import *
assert before[1].items() <= jax.config.values.items()  # A module of JAX may define more.
new = {name.split(".")[0] for name in set(sys.modules) - before[0]} - sys.stdlib_module_names
assert new <= {"metrix", "jax", "jaxlib", "numpy"}, new
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", code], check=True)
