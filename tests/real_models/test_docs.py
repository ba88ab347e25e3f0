"""Runs the examples in the README and the docs that need a pretrained model."""

import pytest

from tests.pages import PAGES, examples

# The README repeats a guide's command, which takes minutes and so runs once.
EXAMPLES = {each.code: each for page in PAGES for each in examples(page) if each.downloads}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """They share it, since later examples read what earlier ones wrote."""
    return tmp_path_factory.mktemp("docs")


# PyTorch warns at length as it exports.
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("example", EXAMPLES.values(), ids=lambda x: f"{x.page.name}:{x.line}")
def test_examples_run(example, folder, monkeypatch):
    monkeypatch.chdir(folder)
    example.run({"__name__": "docs"})
