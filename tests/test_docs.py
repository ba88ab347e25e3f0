"""Runs the examples in the README, the docs and the docstrings, and follows the docs' links."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import metrix

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MODULES = [
    module.name
    for module in pkgutil.walk_packages(metrix.__path__, "metrix.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text()
]


def blocks(page):
    """Blocks marked `py` need files or packages that are not here, and are left out."""
    return list(re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "docs"}
    for block in blocks(page):
        lines_before = "\n" * block.string.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], page, "exec"), namespace)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)


def test_the_reference_has_every_public_name():
    """Each package is listed whole, but the top level is sorted by topic, a name at a time."""
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.rst"))
    assert set(metrix.__all__) - set(re.findall(r":: (?:metrix\.)?(\w+)", pages)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
