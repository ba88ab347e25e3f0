"""What a calibration pass learned about a model. `Statistics` is its public face."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from metrix._data.batch import Batch
from metrix._models import ModelInputs
from metrix._scoring.layers import FirstExamples
from metrix.quant._calibration.distribution import Distribution
from metrix.quant._calibration.float_scores import FloatScores
from metrix.quant._matching import ModelRecord

EXAMPLES_TO_CHECK = 16
# This is a million tokens, but only a few pictures, each of which has many positions.
VALUES_FOR_GPTQ = 2**20


class Observations(NamedTuple):
    """`tensors` has the layers' inputs, and any other tensors that the backend needs ranges for.

    `examples` are the first batches, for GPTQ and for the check. They are never saved.
    """

    model: ModelRecord
    tensors: Mapping[str, Distribution]
    num_examples: int
    scores: FloatScores
    examples: Sequence[Batch] = ()

    def merge(self, other: "Observations") -> "Observations":
        mine, theirs = ({k: len(v.lows) for k, v in it.tensors.items()} for it in (self, other))
        if fault := self.model.difference(other.model) or (mine != theirs and "its tensors differ"):
            raise ValueError(f"cannot merge the statistics of another model: {fault}")
        inputs = larger_inputs(self.model.inputs, other.model.inputs)
        examples = *self.examples, *other.examples
        return Observations(
            ModelRecord(self.model.layers, self.model.parameters or other.model.parameters, inputs),
            {name: seen.merge(other.tensors[name]) for name, seen in self.tensors.items()},
            self.num_examples + other.num_examples,
            self.scores.merge(other.scores),
            FirstExamples(EXAMPLES_TO_CHECK, VALUES_FOR_GPTQ).fill(examples).batches,
        )


def larger_inputs(a: ModelInputs, b: ModelInputs) -> ModelInputs:
    """The larger of two batches' shapes. The answer doesn't depend on their order."""

    def rank(inputs: ModelInputs) -> tuple[int, str]:
        return sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(inputs)), repr(inputs)

    return max(a, b, key=rank)
