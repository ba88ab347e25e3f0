"""A window that moves along with the updates."""

from typing import Any, Unpack

from metrix._core.metric import WrapperOptions, spec_of
from metrix._core.registry import MetricLike, built_in
from metrix._engine.rolling_store import RollingStore
from metrix._engine.state import MAX_STATE_BYTES
from metrix._metrics.wrappers.base import Wrapper
from metrix._metrics.wrappers.bootstrap import Bootstrap
from metrix._util import checks
from metrix._util.typing import PyTree
from metrix.inputs._base import Rows


@built_in()
class Rolling(Wrapper):
    """A metric whose window is the last few updates. The global value is still that of all.

    Each call of `update` or `merge_state` counts as one update, however many rows it has. Inside
    `jit`, the state is that of the inner metric.

    Its states may take 512 MB in all. It goes around a `PerGroup`, not inside one, and doesn't
    combine with `Bootstrap`. It has no `curve()`, and `score` and `compare` refuse it.
    `metrix.merge` joins the updates of equal age, so the window holds the last of each part.

    >>> metric = Rolling("mean", last=2)
    >>> for value in (1, 2, 6):
    ...     metric.update(None, value)
    >>> metric.get(), metric.get_global()
    (('mean', 4.0), ('mean', 3.0))

    Args:
        metric: a compiled metric, in any form that `create` takes. It is not changed. Given a
            composite or a `Collection`, this gives a copy of it in which every member has such a
            window, as do those that are added later.
        last: how many updates the window holds. Each takes the memory of one state.
    """

    _ways_to_shrink = "pass a lower last="

    def __init__(
        self, metric: MetricLike, last: int = 100, **options: Unpack[WrapperOptions]
    ) -> None:
        self.last = checks.whole("last", last, least=1)
        super().__init__(metric, **options)
        if isinstance(self._inner, Bootstrap):
            raise TypeError("a Bootstrap cannot roll; pass the metric inside it")
        if (size := self.last * spec_of(self._inner).num_bytes) > MAX_STATE_BYTES:
            raise ValueError(
                f"{last} states of {self._inner.name} would take {size / 2**20:,.0f} MB, and the "
                f"limit is {MAX_STATE_BYTES // 2**20} MB; {self._ways_to_shrink}"
            )

    def _new_store(self) -> RollingStore:
        return RollingStore(self._metrix_lock, self.last)

    @property
    def _shares_passes(self) -> bool:
        return self._inner._shares_passes

    def empty(self) -> PyTree:
        return self._inner.empty()

    def summarize(self, rows: Rows) -> PyTree:
        return self._inner.summarize(rows)

    def finalize(self, state: PyTree) -> Any:
        return self._inner.finalize(state)

    def _whole(self, state: PyTree) -> PyTree:
        return state
