"""Checks a newly quantized model against the float one, and finds the layers that ruin it."""

import bisect
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from metrix._models import Model
from metrix._models.base import Forward
from metrix._scoring.batch import Batch, num_rows
from metrix._scoring.outputs import kept_positions
from metrix._util.messages import Message, Option, warn
from metrix._util.text import printable
from metrix._util.trees import is_array, ordered
from metrix.quant._matching import listing
from metrix.quant._plan import Plan

# Below this signal-to-noise ratio, the error is over a third of the size of the outputs.
RUINED_DB = 10
_MAX_BLAMED = 3


def check_outputs(source: Model, int8: Model, plan: Plan, sample: Sequence[Batch]) -> str:
    """Warn if `int8` is far from `source` on `sample`, and return a sentence on how close it is."""
    reference = _outputs(source.compiled(), sample)
    if not (known := np.isfinite(reference)).any():
        return "Not checked against the float model; metrix.compare does that on your data."
    # An offset that all the outputs share would hide the noise, so little of it counts as signal.
    signal = max(reference[known].var(), np.mean(reference[known] ** 2) / 100, math.ulp(0))

    def snr_db(model: Forward) -> float:
        outputs = _outputs(model, sample)
        if outputs.shape != reference.shape:  # A detector may find another number of boxes.
            return math.nan
        noise = np.nan_to_num(np.mean((outputs[known] - reference[known]) ** 2), nan=math.inf)
        return 10 * (math.log10(signal) - math.log10(noise)) if noise else math.inf

    def snr_db_without(names: Sequence[str]) -> float:
        return snr_db(source.trial(plan._in_float(names, "on trial")._ranges))

    found = left = snr_db(int8)
    summary = (
        f"On {sum(map(num_rows, sample))} calibration examples, the outputs' signal-to-noise ratio "
        f"is {found:.1f} dB"
    )
    names = [layer.name for layer in plan.layers if layer.reason is None]
    blamed: list[str] = []
    while left < RUINED_DB and names and len(blamed) < _MAX_BLAMED:
        # With the layers turned to int8 in order, bisection finds the one that ruins the outputs.
        first = bisect.bisect(
            range(1, len(names)),
            False,
            key=lambda n: snr_db_without(blamed + names[n:]) < RUINED_DB,
        )
        blamed.append(names.pop(first))
        left = snr_db_without(blamed)
    if blamed:
        cause = f"int8 ruins {listing(blamed)}. {summary}, and {left:.1f} dB with that in float. "
        remedy = "Keep it in float with ", Option("ignore"), ", or try another ", Option("method")
        warn(Message(printable(cause), *remedy))
    return f"{summary}."


def _outputs(model: Forward, sample: Sequence[Batch]) -> NDArray[np.float64]:
    """The logits, or else the first float output, as one vector. Under `jit` it is empty."""
    parts = [np.zeros(0)]
    for batch in sample:
        outputs = model(batch.inputs)
        outputs = outputs.get("logits", outputs) if isinstance(outputs, Mapping) else outputs
        arrays = filter(is_array, jax.tree.leaves(ordered(outputs)))
        output = next((each for each in arrays if jnp.issubdtype(each.dtype, jnp.floating)), None)
        if output is not None and not isinstance(output, jax.core.Tracer):
            parts.append(kept_positions(np.asarray(output), batch.mask).ravel().astype(np.float64))
    return np.concatenate(parts)
