"""Scores one model on batches, on one device or several."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping

from metrix._core.registry import MetricLike
from metrix._core.sync import gathered
from metrix._data.batch import BatchLike, count_examples
from metrix._data.devices import Devices
from metrix._data.tasks import Task, task_metrics
from metrix._models import ModelLike, as_model
from metrix._scoring.feeding import Scorer, check_read
from metrix._scoring.logits import LogitCheck
from metrix._scoring.stopwatch import Stopwatch
from metrix._scoring.stream import Stream, task_of
from metrix._util import checks
from metrix._util.text import number, printable, rate, table
from metrix._util.typing import Value


@dataclasses.dataclass(frozen=True)
class Score:
    """The result of `score`. It prints as a table.

    Attributes:
        metrics: `{name: value}`; empty without labels.
        num_examples: the rows that were scored. Masked ones don't count.
        examples_per_second: of the model alone in one process, less compilation and data loading.
        notes: what else a reader should know, such as that int8 can overflow on this processor.

    >>> import numpy as np
    >>> score(lambda x: x, [(np.eye(2), np.array([0, 0]))]).metrics["accuracy"]
    0.5
    """

    metrics: dict[str, Value]
    num_examples: int
    examples_per_second: float
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [(name, number(it)) for name, it in self.metrics.items()]
        rows.append(("examples", f"{self.num_examples:,}"))
        if math.isfinite(self.examples_per_second):
            rows.append(("examples/s", rate(self.examples_per_second)))
        return "\n\n".join([table(rows), *map(printable, self.notes)])


def score(
    model: ModelLike,
    batches: Iterable[BatchLike],
    metrics: MetricLike | None = None,
    *,
    max_examples: int | None = None,
    devices: Devices | None = None,
    from_logits: bool | None = None,
    provider: str | None = None,
    sync: bool = False,
    task: Task | None = None,
) -> Score:
    """Run `model` over `batches`, and judge its outputs by `metrics`.

    A JAX function is not compiled for you, except in a comparison with a model from
    `quantize_model`, where all the JAX models are compiled alike. PyTorch and Flax NNX modules run
    in evaluation mode without gradients, and get their own modes back after each call. That holds
    for modules that your function refers to, too.

    A PyTorch module is first given a batch as it is. If it fails on that, it gets the arrays as
    tensors, on its device and in its float type. A dict whose keys are the names of its arguments
    is then passed as keywords, and a tuple is spread if it needs several arguments. Without a GPU,
    a Hugging Face model with weights of 16 bits runs in float32.

    A metric can pick one of several outputs by its `output_names`, or if it is a metric of plain
    values such as `Loss`, by its own name. A model may also return a list with a string or a dict
    of boxes for each example. The labels are then such a list too, and the inputs may be a list of
    arrays of different sizes. Inputs that are strings reach the model as a NumPy array.

    A subclass of `EvalMetric` is given two arrays, where MXNet gives two lists of arrays. So a copy
    of it is tried on the first batch, here and in `callbacks.fit`. It gets lists of one array if
    its `update` only picks entries, as in `labels[0]`, or loops over its arguments and fails on
    arrays.

    Args:
        model: a callable from one batch of inputs to outputs, a PyTorch module, the path of an
            ONNX file, a GGUF file or a Hugging Face folder, or a name such as "hf://owner/model".
            Of several outputs, "logits" or else the first is scored.
        batches: each `(inputs, labels)`, a `Batch`, or inputs alone. If the outputs are by token,
            the padding that an `attention_mask` among the inputs marks is left out.
        metrics: anything that `create` takes; instances are copied, and left as they are. By
            default top-1 and, with more than five classes, top-5.
        max_examples: stop after exactly this many unmasked rows.
        devices: split each batch's rows over these devices, or over this many local ones. The
            weights must be NumPy arrays, uncommitted JAX arrays, or replicated over them.
        from_logits: whether the outputs are logits or probabilities, which they must bear out.
            With False, a language model's default perplexity reads probabilities.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
        sync: whether to give one result for the batches of all processes, under `jax.distributed`
            or `torch.distributed`. Each must call this, with some examples of its own.
        task: "next_token" scores a language model: each position's label is the token after it,
            and the default metric is perplexity. With "embedding" there is no default metric.

    Returns:
        A `Score` with each metric's value, the number of examples and the model's speed.

    Raises:
        TypeError: if `model` can't be called, or `batches` is no iterable of batches.
        ValueError: if there are no examples, the labels don't fit the outputs and the metrics, or
            the outputs contradict `from_logits`.

    >>> import numpy as np
    >>> result = score(lambda x: x, [(np.eye(4), np.array([0, 1, 2, 0]))])
    >>> result.metrics, result.num_examples
    ({'accuracy': 0.75}, 4)
    """
    source = as_model(model, provider)
    task = task_of(batches, task, source)
    scorer, stream = (
        Scorer(task_metrics(metrics, task, from_logits)),
        Stream([source], task, devices),
    )
    run, check = Stopwatch(source), LogitCheck(from_logits)
    for batch in map(stream.spread, stream.read(batches, run.untimed, max_examples)):
        outputs = run(batch.inputs, count_examples(batch))
        check.update(outputs, batch.mask, scorer.members)
        scorer.update(batch, outputs)
        check_read(batch, scorer.members)
        if batch.cluster is not None and not stream.has_text:
            raise TypeError("cluster= bears on intervals, which only compare has; leave it out")
    stream.finish("score", sync=checks.flag("sync", sync))
    speed = run.examples_per_second()
    if sync:
        scorer.sync()
        speed = statistics.fmean(gathered(speed))
    check.finish()
    notes = *stream.notes, *source.notes
    if not scorer.members and isinstance(batch.inputs, Mapping) and "input_ids" in batch.inputs:
        notes += ('There are no metrics. To score a language model, give task="next_token".',)
    return Score(scorer.values(), stream.num_examples, speed, notes)
