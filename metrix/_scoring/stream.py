"""The pass over the batches that `score`, `compare` and `collect_statistics` all make."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax

from metrix._core.sync import gathered
from metrix._data.batch import NO_EXAMPLES, Batch, BatchLike, count_examples, num_rows
from metrix._data.devices import Devices, mesh_of, spread
from metrix._data.sampling import first_examples
from metrix._data.source import Source, Tokenizer, digest
from metrix._data.tasks import Task, task_batches
from metrix._models import Model, Outputs
from metrix._models.base import LABEL_KEYS
from metrix._models.recorded.model import Recorded
from metrix._models.tokenizers import TokenSample


class Stream:
    """Readies batches for `models`, counts their examples, and gathers `notes` on them.

    If the first model is a record, the batches are its own, or must be the same.

    Attributes:
        task: the one that was given, or else that of the record or of batches of text.
        first_index: the place in the stream of the latest batch's first row.
        digest: the latest batch's hash. Hashing copies it to the host, so `hashes` must ask.
        tokenizer: that of the batches, or else of a model, if the task is "next_token".
        sample: what other tokenizers must agree on.
    """

    def __init__(
        self,
        models: Sequence[Model],
        task: Task | None,
        devices: Devices | None,
        pad: bool = True,
        hashes: bool = False,
    ) -> None:
        self._record = models[0] if isinstance(models[0], Recorded) and models[1:] else None
        self._models, self.task = models[1:] if self._record else models, task
        mesh = mesh_of(devices, all(model.takes_devices for model in self._models))
        self.spread = functools.partial(spread, mesh=mesh, pad=pad)
        self.num_examples = self.first_index = 0
        self.notes: dict[str, None] = {}
        self.tokenizer: Tokenizer | None = None
        self.sample = self._record.header.sample if self._record else None
        self._source: Source | None = None
        self._hashes, self.digest = hashes, b""
        self._hash, self._shared_examples = hashlib.sha256(), 0

    def read(
        self,
        batches: Iterable[BatchLike] | None,
        run: Callable[[Batch], Outputs],
        max_examples: int | None,
    ) -> Iterator[Batch]:
        """Each batch that has examples, not yet spread. It may `run` one to see what is padding."""
        self._source = batches if isinstance(batches, Source) else None
        most = self._record.header.max_examples if self._record else max_examples
        ready = None
        if batches is not None:
            ready = task_batches(
                batches, self.task, lambda x: run(self.spread(x)), self._models, most
            )
        if self._record:
            with_examples = None if ready is None else filter(count_examples, ready)
            ready = first_examples(self._record.replay(with_examples), max_examples)
        if ready is None:
            raise TypeError("pass the batches; only a baseline that record() wrote has its own")
        for batch in ready:
            if examples := count_examples(batch):
                if self.task == "next_token" and not self.num_examples:
                    self._check_tokenizers(batch)
                self.num_examples += examples
                self._shared_examples += examples * _is_shared(batch)
                self.notes |= dict.fromkeys(_overlooked(batch))
                self.first_index += self._record.skipped_rows if self._record else 0
                self.digest = digest(batch) if self._hashes else b""
                self._hash.update(self.digest)
                yield batch
            self.first_index += num_rows(batch)

    def finish(self, purpose: str, *, sync: bool = False) -> None:
        """Raise if there were no examples. With `sync`, count those of all processes."""
        own = self.num_examples, self._shared_examples, self._hash.digest()
        counts, shared, hashes = zip(*gathered(own) if sync else [own], strict=True)
        if 0 in counts:
            where = f" in process {counts.index(0)}" if len(counts) > 1 else ""
            raise ValueError(f"there are no examples to {purpose}{where}: {NO_EXAMPLES}")
        if len(counts) > 1:
            self.num_examples = sum(counts) - sum(shared[1:])
            self._hash = hashlib.sha256(b"".join(hashes))

    @property
    def has_text(self) -> bool:
        """Whether the batches were made of text, with clusters that nobody asked for."""
        return self._source is not None and self._source.tokenizer is not None

    def example_name(self, index: int) -> str | None:
        return self._source.example_name(index) if self._source else None

    @property
    def provenance(self) -> str:
        what = self._source.description if self._source else "batches from Python"
        if self._record and not self._source:
            what = self._record.data
        return f"{what}; SHA-256 of the batches {self._hash.hexdigest()}"

    def _check_tokenizers(self, batch: Batch) -> None:
        owners = self._source, *self._models
        known = [each.tokenizer for each in owners if each is not None and each.tokenizer]
        self.tokenizer = next((each for each in known if each.decode), None)
        if self.tokenizer and not self.sample:
            self.sample = TokenSample.of(self.tokenizer, batch.labels[batch.mask].tolist())
        if self.sample:
            self.sample.check(known)


def task_of(batches: object, task: Task | None, baseline: Model) -> Task | None:
    """The task that is given, or else the one that a record or batches of text are for."""
    if not isinstance(baseline, Recorded):
        return task or ("next_token" if isinstance(batches, Source) and batches.tokenizer else None)
    if task not in (None, own := baseline.header.task):
        raise ValueError(f"{baseline.title} was recorded with task={own!r}; leave task= out")
    return own


def _is_shared(batch: Batch) -> bool:
    """Whether every process has this batch, as part of a global array."""
    return not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(batch.inputs))


def _overlooked(batch: Batch) -> Iterator[str]:
    """Notes on labels in a dict of inputs, which the caller may expect the metrics to get."""
    for name in batch.inputs if isinstance(batch.inputs, Mapping) else ():
        # They can't be used unasked: a language model's "labels" are not yet shifted, for example.
        if batch.labels is None and name in LABEL_KEYS:
            yield (
                f"The batches have no labels, since a dict goes to the model whole. To take "
                f"metrics on its {name!r}, pass each batch as (batch, batch[{name!r}])."
            )
