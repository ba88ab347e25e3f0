"""Makes batches of text, and records a baseline's outputs on any batches."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from metrix._data.batch import Batch, BatchLike, count_examples, num_rows
from metrix._data.outputs import main_output, on_host
from metrix._data.tasks import Task
from metrix._data.texts import TextBatches
from metrix._models import ModelLike, as_model, as_tokenizer
from metrix._models.recorded.model import SUFFIX, tokens_of
from metrix._models.recorded.sketch import SMALLEST_VOCABULARY, Sketch
from metrix._scoring import provenance
from metrix._scoring.distances import ScoreKind, log_probabilities
from metrix._scoring.stopwatch import Stopwatch
from metrix._scoring.stream import Stream, task_of
from metrix._util import checks
from metrix._util.files import PathLike
from metrix._util.typing import HostArray

LENGTH = 512


def text_batches(
    texts: PathLike | Iterable[str], tokenizer: Any, length: int = LENGTH, *, key: str = "text"
) -> Iterable[Batch]:
    """Cut documents into windows of tokens, as batches for `task="next_token"`.

    Windows don't overlap, and each begins with whatever the tokenizer puts before a text. A
    document's windows are one cluster. If there is only one document, runs of neighbouring windows
    are. Files are read as the batches are, which can be done again and again.

    Args:
        texts: a list of texts, or the path of a UTF-8 file or of a folder of them. Each file is a
            document, but a `.jsonl` file has one on each line.
        tokenizer: one of transformers or of tokenizers, a function from a text to its ids, or a
            model that has its own: a GGUF file, a Hugging Face folder or an "hf://" name.
        length: the most tokens in a window, and in a batch.
        key: where the objects of a `.jsonl` file have their text.

    Returns:
        Batches whose inputs are a dict of "input_ids" and "attention_mask".

    Raises:
        TypeError: if a text is no string.
        ValueError: as the batches are read, if a file is no such text, or no text has two tokens.

    >>> (batch,) = text_batches(["abc", "de"], lambda text: list(text.encode()))
    >>> batch.inputs["input_ids"][:, :4].tolist()
    [[97, 98, 99, 0], [100, 101, 0, 0]]
    """
    if isinstance(texts, str | os.PathLike):
        Path(texts).stat()
    else:
        texts = list(texts)
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("texts must be a path, or a list of strings that has none missing")
    own = as_tokenizer(tokenizer)
    return TextBatches(texts, own, checks.whole("length", length, least=len(own.start) + 2), key)


def record(
    model: ModelLike,
    batches: Iterable[BatchLike],
    path: PathLike,
    *,
    max_examples: int | None = None,
    provider: str | None = None,
    task: Task | None = None,
) -> None:
    """Run a baseline once, and write a file that `compare` takes in its place.

    A language model takes about 1 KB for each token. Its perplexity and top-k accuracy stay exact,
    and the KL divergence from it is an estimate. Any other model's main output is kept whole.
    Inputs that are token ids are kept too, so `compare` then needs no batches.

    For each token, it keeps the probabilities of the true token and of the 64 likeliest. It also
    draws 64 tokens from the rest by their probability, so the estimate has no bias. A report
    against such a record has no signal-to-noise ratio, and its `estimates` names the figures that
    are not exact.

    Args:
        model: as for `score`.
        batches: as for `score`.
        path: the file to write, atomically. Its name must end in ".metrix".
        max_examples: stop after exactly this many unmasked rows.
        provider: the execution provider on which an ONNX model runs, such as "cuda".
        task: as for `compare`.

    Raises:
        TypeError: as for `score`.
        ValueError: as for `score`, or if the outputs are not numbers.

    >>> import pathlib, tempfile
    >>> import metrix
    >>> batches = [(np.eye(4), np.arange(4))]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     record(np.abs, batches, path := pathlib.Path(folder, "baseline.metrix"))
    ...     metrix.compare(path, np.square, batches).agreement
    1.0
    """
    from metrix._models.recorded import file

    if Path(path).suffix.lower() != SUFFIX:
        raise ValueError(f"the name of a record must end in {SUFFIX}; got {path}")
    source = as_model(model, provider)
    stream = Stream([source], task_of(batches, task, source), None, hashes=True)
    clock = Stopwatch(source)
    count, next_index, vocabularies, has_inputs = 0, 0, set[int | None](), True
    with file.writing(path) as add:
        for count, batch in enumerate(stream.read(batches, clock.untimed, max_examples), 1):
            tokens, identity = tokens_of(batch), np.frombuffer(stream.digest, np.uint8)
            outputs = on_host(main_output(clock(batch.inputs, count_examples(batch))), copy=None)
            kept = _kept(outputs, batch, stream.task, seed=count)
            vocabularies.add(None if "outputs" in kept else outputs.shape[-1])
            if len(vocabularies) > 1:
                raise ValueError(
                    f"the outputs for batch {count}, of shape {outputs.shape}, have another "
                    "vocabulary than those before; record one model at a time"
                )
            has_inputs &= bool(tokens)
            facts = {"rows": num_rows(batch), "seconds": clock.last_seconds, "digest": identity}
            facts["skipped_rows"] = stream.first_index - next_index
            next_index = stream.first_index + num_rows(batch)
            add(tokens | kept | {name: np.asarray(x) for name, x in facts.items()})
        stream.finish("record")
        speed = clock.examples_per_second()
        header = file.Header(
            file.FORMAT,
            file.VERSION,
            task=stream.task,
            num_batches=count,
            vocabulary=vocabularies.pop(),
            has_inputs=has_inputs,
            max_examples=max_examples and int(max_examples),
            weight_bytes=source.reported_bytes(batch.inputs),
            examples_per_second=speed if math.isfinite(speed) else None,
            warm_up_seconds=clock.warm_up_seconds,
            notes=list(source.notes),
            provenance={
                "baseline": provenance.of_model(source),
                "data": stream.provenance,
                "versions": provenance.versions(),
            },
            sample=stream.sample,
        )
        add(header)


def _kept(outputs: HostArray, batch: Batch, task: Task | None, seed: int) -> dict[str, HostArray]:
    if outputs.dtype.kind in "OST" or not outputs.ndim:
        raise ValueError(
            "only outputs that are arrays of numbers can be recorded; compare directly"
        )
    if task != "next_token" or outputs.shape[-1] < SMALLEST_VOCABULARY:
        # NumPy's files have no bfloat16.
        return {"outputs": outputs.astype(np.float32) if outputs.dtype.kind == "V" else outputs}
    labels, size = batch.labels, outputs.shape[-1]
    is_outside = batch.mask & ((labels < 0) | (labels >= size))
    if outputs.size != labels.size * size or is_outside.any():
        raise ValueError(
            f"tokens of shape {labels.shape}, with ids up to {labels.max()}, don't fit outputs of "
            f"shape {outputs.shape}; the model must give logits for each token, from its tokenizer"
        )
    (kind := ScoreKind()).add(outputs.reshape(-1, size)[batch.mask.argmax(), None])
    logits = log_probabilities(outputs) if kind.is_softmax else outputs
    form = {"is_softmax": np.array(kind.is_softmax), "is_flat": np.array(outputs.ndim == 2)}
    return Sketch.of(logits, labels, batch.mask, seed)._asdict() | form
