"""Reads from the text of a program that XLA has compiled for a GPU what running it would take."""

import math
import re
from typing import NamedTuple

# These only name or regroup memory. Every other instruction of the entry computation is a launch.
FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
LOOK_UPS = {"gather", "dynamic-slice"}
# The rows after the last whole block are read apart, which is no pass over the input.
NEGLIGIBLE_SHARE = 0.01
BRANCHES = {"conditional", "while"}
TRANSFERS = {"infeed", "outfeed", "send", "recv"}

HEADING = re.compile(r"(ENTRY )?%(\S+) .*\{$")
INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(.*)")


class Instruction(NamedTuple):
    name: str
    opcode: str
    operands: list[str]
    size: int  # The elements of its largest result.
    number: int | None  # Which parameter it is.
    attributes: str
    is_root: bool


class Module:
    def __init__(self, text):
        self.computations = {}
        for line in text.splitlines():
            if heading := HEADING.match(line):
                body = self.computations[heading[2]] = []
                if heading[1]:
                    self.entry = body
            elif parts := INSTRUCTION.match(line):
                body.append(_instruction(*parts.groups()))

    def launches(self):
        return sum(each.opcode not in FREE for each in self.entry)

    def branches(self):
        """A loop counts too, since the host may have to fetch its condition."""
        return sum(each.opcode in BRANCHES for each in self._everything())

    def round_trips(self):
        return sum(
            each.opcode in TRANSFERS or bool(re.search(r'target="\w*callback', each.attributes))
            for each in self._everything()
        )

    def full_reads(self, number):
        """The launches that go through all of a parameter, and don't just look up entries."""
        views = {each.name for each in self.entry if each.number == number}
        reads = 0
        for each in self.entry:
            places = [place for place, name in enumerate(each.operands) if name in views]
            if places and each.opcode in FREE:
                views.add(each.name)
            elif places:
                reads += any(self._reads_whole(each, place) for place in places)
        return reads

    def _reads_whole(self, user, place):
        if user.opcode != "fusion":
            return user.opcode not in LOOK_UPS
        body = self.computations[re.search(r"calls=%([^\s,]+)", user.attributes)[1]]
        (parameter,) = (each for each in body if each.number == place)
        # Inside a fusion, elementwise work is done only for the entries that are asked for later.
        unevaluated = {parameter.name}
        for each in body:
            if unevaluated.isdisjoint(each.operands) or each.opcode in LOOK_UPS:
                continue
            if each.opcode == "slice" and each.size < parameter.size * NEGLIGIBLE_SHARE:
                continue
            if each.is_root or each.size != parameter.size:
                return True
            unevaluated.add(each.name)
        return False

    def _everything(self):
        return (each for body in self.computations.values() for each in body)


def _instruction(root, name, result, opcode, operands, attributes):
    shapes = re.findall(r"\[([\d,]*)\]", result)
    size = max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)
    number = int(operands) if opcode == "parameter" else None
    names = re.findall(r"%([^\s,]+)", operands)
    return Instruction(name, opcode, names, size, number, attributes, bool(root))
