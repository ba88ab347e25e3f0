"""The pass over the batches that `score`, `compare` and `collect_statistics` all make."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from metrix._data.batch import NO_EXAMPLES, Batch, BatchLike, count_examples
from metrix._data.devices import Devices, mesh_of, spread
from metrix._data.tasks import Task, task_batches
from metrix._models import Model, Outputs
from metrix._models.base import LABEL_KEYS


class Stream:
    """Readies batches for `models`, counts their examples, and gathers `notes` on them."""

    def __init__(
        self, models: Sequence[Model], task: Task | None, devices: Devices | None, pad: bool = True
    ) -> None:
        self._models, self._task = models, task
        mesh = mesh_of(devices, all(model.takes_devices for model in models))
        self.spread = functools.partial(spread, mesh=mesh, pad=pad)
        self.num_examples = 0
        self.notes: dict[str, None] = {}

    def read(
        self,
        batches: Iterable[BatchLike],
        run: Callable[[Batch], Outputs],
        max_examples: int | None,
        purpose: str,
    ) -> Iterator[Batch]:
        """Each batch that has examples, not yet spread. It may `run` one to see what is padding."""
        for batch in task_batches(
            batches, self._task, lambda it: run(self.spread(it)), self._models, max_examples
        ):
            if examples := count_examples(batch):
                self.num_examples += examples
                self.notes |= dict.fromkeys(_overlooked(batch))
                yield batch
        if not self.num_examples:
            raise ValueError(f"there are no examples to {purpose}: {NO_EXAMPLES}")


def _overlooked(batch: Batch) -> Iterator[str]:
    """Notes on labels in a dict of inputs, which the caller may expect the metrics to get."""
    for name in batch.inputs if isinstance(batch.inputs, Mapping) else ():
        # They can't be used unasked: a language model's "labels" are not yet shifted, for example.
        if batch.labels is None and name in LABEL_KEYS:
            yield (
                f"The batches have no labels, since a dict goes to the model whole. To take "
                f"metrics on its {name!r}, pass each batch as (batch, batch[{name!r}])."
            )
