"""What `compare` found."""

import dataclasses
import json
import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from metrix._scoring import _html, _text
from metrix._scoring._intervals import LEVEL
from metrix._scoring._layers import LayerProbe
from metrix._scoring._verdict import Difference, Verdict, judge
from metrix._util.files import PathLike, written

FORMAT, VERSION = "metrix.report", 1
DEFAULT_MAX_DROP = 0.01

T = TypeVar("T")


class Pair(NamedTuple, Generic[T]):
    baseline: T
    candidate: T


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """Two models on the same examples. It prints as a table.

    Attributes:
        metrics: for each name, `baseline`, `candidate`, `delta`, `interval` and `p_value`.
        agreement: the share of top-1 answers that are the same; None without classes.
        kl_divergence: the mean KL(baseline || candidate) in nats; None without class scores.
        snr_db: the power of the baseline's outputs over that of the candidate's error.
        logit_snr_db: the same for logits less each row's mean, since adding a constant to a row
            changes no probability; None without logits.
        speedup_is_significant: whether `speedup` is further from 1 than timing noise explains.
        examples_per_second: of each model alone, less compilation and data loading.
        warm_up_seconds: spent in the first call on each shape of batch, where JAX compiles.
        weight_bytes: None for a model whose weights can't be found.
        notes: what else a reader should know, such as the choices that `tune` made.
    """

    metrics: dict[str, Difference]
    num_examples: int
    agreement: float | None
    kl_divergence: float | None
    snr_db: float | None
    logit_snr_db: float | None
    speedup_is_significant: bool
    examples_per_second: Pair[float]
    warm_up_seconds: Pair[float]
    weight_bytes: Pair[int | None]
    notes: tuple[str, ...] = ()
    _layers: LayerProbe | None = dataclasses.field(default=None, repr=False)
    _tuned_for: Verdict | None = dataclasses.field(default=None, repr=False)

    @property
    def speedup(self) -> float:
        """How many times as fast the candidate ran; below 1, it was slower."""
        return self.examples_per_second.candidate / self.examples_per_second.baseline

    def verdict(self, max_drop: float | None = None, metric: str | None = None) -> Verdict:
        """Whether `metric` drops by no more than `max_drop`, in its own units and worse direction.

        It is "pass" if the whole 95% interval is within `max_drop`, "fail" if none of it is, and
        otherwise "inconclusive". The defaults are 0.01 and the first metric, or what `tune` had.
        """
        tuned = self._tuned_for
        if max_drop is None:
            max_drop = tuned.max_drop if tuned else DEFAULT_MAX_DROP
        if metric is None and tuned:
            metric = tuned.metric
        return judge(self.metrics, self.num_examples, max_drop, metric)

    def to_json(
        self,
        path: PathLike | None = None,
        *,
        max_drop: float | None = None,
        metric: str | None = None,
    ) -> str:
        """The report as strict JSON, also written to `path` if given.

        It holds a verdict if one is asked for. Numbers that are not finite become null.
        """
        asked = max_drop is not None or metric is not None or self._tuned_for
        verdict = self.verdict(max_drop, metric) if asked else None
        content = {
            "format": FORMAT,
            "version": VERSION,
            "confidence": LEVEL,
            "verdict": verdict and {"outcome": str(verdict), **vars(verdict)},
            "speedup": self.speedup,
            **jsonable(self),
        }
        return written(json.dumps(jsonable(content), indent=2, allow_nan=False) + "\n", path)

    def to_html(
        self,
        path: PathLike | None = None,
        *,
        max_drop: float | None = None,
        metric: str | None = None,
    ) -> str:
        """One self-contained page, also written to `path` if given.

        For a candidate that metrix quantized, the page shows each layer's error and inputs, which
        takes a run of the model for each layer on a few of the examples.
        """
        try:
            verdict = self.verdict(max_drop, metric)
        except ValueError:
            if max_drop is not None or metric is not None:
                raise
            verdict = None
        return written(_html.page(self, verdict), path)

    def __str__(self) -> str:
        return _text.report(self, self._tuned_for)


def jsonable(value: Any) -> Any:
    """`value` in JSON's own types, less private fields."""
    if isinstance(value, Report | Difference):
        value = {name: each for name, each in vars(value).items() if not name.startswith("_")}
    elif isinstance(value, Pair):
        value = value._asdict()
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: jsonable(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
