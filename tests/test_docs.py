"""Runs the examples in the README, the docs and the docstrings, and follows the docs' links."""

import doctest
import importlib
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

import metrix
from tests.pages import PAGES, ROOT, examples

pytestmark = pytest.mark.usefixtures("quick_compiles")

MODULES = [
    module.name
    for module in pkgutil.walk_packages(metrix.__path__, "metrix.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text()
]


def quick_examples(page):
    return [example for example in examples(page) if not example.downloads]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::lightning")
@pytest.mark.filterwarnings("ignore:.*pin_memory:UserWarning")  # Trainer expects a GPU.
@pytest.mark.parametrize("page", [*filter(quick_examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/other_tools", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "docs"}
    with threadpool_limits(1):  # On a busy machine, BLAS's threads spend seconds waiting.
        for example in quick_examples(page):
            example.run(namespace)


def test_only_examples_for_a_gpu_are_left_out():
    left_out = [page for page in PAGES if re.search(r"^```(py|bash)$", page.read_text(), re.M)]
    assert [page.name for page in left_out] == ["gpu.md"]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)


def test_the_reference_has_every_public_name():
    """Each package is listed whole, but the top level is sorted by topic, a name at a time."""
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.rst"))
    assert set(metrix.__all__) - set(re.findall(r":: (?:metrix\.)?(\w+)", pages)) == set()


def anchors(page):
    """GitHub and Sphinx both make these of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), path
