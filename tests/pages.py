"""Finds the examples in the README and the docs, and runs them in the current folder."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from metrix._cli import main

ROOT = Path(__file__).parents[1]
# The README comes after the guides, which make the files that its commands read.
PAGES = [*sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("*.md"))]


class Example(NamedTuple):
    page: Path
    line: int
    language: str
    code: str

    @property
    def downloads(self):
        """Whether it needs a pretrained model, which leaves it to `make test-models`."""
        return bool(re.search(r"hf://|\.gguf|from_pretrained|smollm2|export_to_onnx", self.code))

    def run(self, namespace):
        if self.language == "python":
            exec(compile("\n" * self.line + self.code, self.page, "exec"), namespace)
            return
        for line in self.code.replace("\\\n", "").splitlines():
            match shlex.split(line, comments=True):
                case ["metrix", *arguments]:
                    assert main(arguments) == 0, line
                case ["python", script, *arguments] if script.startswith("examples/"):
                    with mock.patch.object(sys, "argv", [script, *arguments]):
                        runpy.run_path(str(ROOT / script), run_name="__main__")


def examples(page):
    """Blocks that are marked `py`, and not `python`, need a GPU and are left out."""
    text = page.read_text()
    return [
        Example(page, text.count("\n", 0, block.start(2)), *block.groups())
        for block in re.finditer(r"^```(python|sh|yaml)\n(.*?)^```", text, re.M | re.S)
    ]
