"""What a classifier's metrics may ask about each row."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from metrix._kernels import order, wide
from metrix._kernels.scores import Scores
from metrix._kernels.survey import survey
from metrix._kernels.window import load
from metrix.inputs._base import Rows, Traced
from metrix.inputs._causes import Cause
from metrix.inputs._layout import Layout, by_row, without

if TYPE_CHECKING:
    from metrix.inputs._classes import Classes

_PROBABILISTIC = ("label_log_probability", "confidence", "probabilities")
FEATURES = ("hit", "predicted", "rank", "scores", *_PROBABILISTIC)


def _checks_probabilities(inputs: "Classes") -> bool:
    is_probabilistic = inputs.threshold is not None or any(u in _PROBABILISTIC for u in inputs.uses)
    return is_probabilistic and not inputs.from_logits


def _facts_for(inputs: "Classes") -> set[str]:
    uses = set(inputs.uses) - (set() if inputs.threshold is None else {"hit", "predicted"})
    needs = {
        "hit": "hit" in uses,
        "rank": "rank" in uses,
        "argmax": bool(uses & {"predicted", "confidence"}),
        "log_loss": "label_log_probability" in uses and inputs.from_logits,
        "improbable": _checks_probabilities(inputs),
    }
    return {fact for fact, needed in needs.items() if needed}


class ClassRows(Rows):
    """What `summarize` receives for `Classes`."""

    def __init__(self, batch: Traced, layout: Layout, inputs: "Classes") -> None:
        super().__init__(batch, layout)
        self._inputs = inputs
        self._has_class_axis = bool(layout.pred_axes) and not inputs.multilabel
        self._label_ids, self._bad_label = batch.once((layout, "labels"), self._read_labels)

    @property
    def labels(self) -> Array:
        if self._inputs.soft_labels:
            return wide.to_native(self._label_table).astype(jnp.float32)
        return self._label_ids

    @property
    def column(self) -> Array:
        columns = self._inputs.num_classes if self._inputs.multilabel else 1
        return jnp.arange(len(self._label_ids), dtype=jnp.int32) % (columns or 1)

    @property
    def hit(self) -> Array:
        self._require("hit")
        if self._has_class_axis and self._inputs.threshold is None and "argmax" not in self._facts:
            return jnp.equal(self._facts["rank"], 0)
        return jnp.equal(self._predicted, self._label_ids)

    @property
    def predicted(self) -> Array:
        self._require("predicted")
        return self._predicted

    @property
    def rank(self) -> Array:
        self._require("rank")
        return self._facts["rank"]

    @property
    def label_log_probability(self) -> Array:
        self._require("label_log_probability")
        if self._inputs.from_logits:
            return -self._facts["log_loss"]
        return jnp.log(self._label_score)

    @property
    def confidence(self) -> Array:
        self._require("confidence")
        if not self._has_class_axis:
            return jnp.maximum(self._probabilities, 1 - self._probabilities)
        top = self._shaped(self._facts["argmax"])
        if not self._inputs.from_logits:
            return order.widen(self._kernel.pick(top)).ravel()
        live = self._shaped(self.weights.keep)
        return jnp.exp(-survey(self._kernel, top, live, {"log_loss"})["log_loss"]).ravel()

    @property
    def scores(self) -> Array:
        self._require("scores")
        return self._scores

    @property
    def probabilities(self) -> Array:
        self._require("probabilities")
        return self._probabilities

    @property
    def _label_score(self) -> Array:
        return order.widen(self._kernel.pick(self._shaped(self._label_ids))).ravel()

    @property
    def _scores(self) -> Array:
        table: Array = by_row(order.widen(load(self._batch.arrays.preds)), self._layout.pred_axes)
        return table if self._has_class_axis else table.ravel()

    @property
    def _probabilities(self) -> Array:
        if not self._inputs.from_logits:
            return self._scores
        if not self._has_class_axis:
            return jax.nn.sigmoid(self._scores)
        return jax.nn.softmax(self._logits_below_top, axis=1)

    @property
    def _logits_below_top(self) -> Array:
        """Logits less the row's highest, which is defined for infinite ones too."""
        top = self._scores.max(axis=1, keepdims=True)
        return jnp.where(self._scores == top, 0, self._scores - top)

    @property
    def _log_odds(self) -> Array:
        """Each class's softmax probability on the logit scale, where high ones don't round to 1."""
        logits = self._logits_below_top
        if logits.shape[1] == 2:
            return logits - logits[:, ::-1]
        is_top = logits == 0
        below_top = jnp.sum(jnp.where(is_top, 0, jnp.exp(logits)), axis=1, keepdims=True)
        tops = jnp.sum(is_top, axis=1, keepdims=True, dtype=logits.dtype)
        return logits - jnp.log(below_top + (tops - jnp.exp(logits)))

    @property
    def _predicted(self) -> Array:
        if not self._layout.scores:
            return wide.to_ids(self._given_ids).ravel()
        threshold = self._inputs.threshold
        if threshold is None and self._has_class_axis:
            return self._facts["argmax"]
        score, cut = self._scores, np.float64(0.5 if threshold is None else threshold)
        if self._inputs.from_logits:
            with np.errstate(divide="ignore"):
                cut = np.log(cut / (1 - cut))
            if self._has_class_axis:
                score = self._logits_below_top[:, 1] - self._logits_below_top[:, 0]
        elif self._has_class_axis:
            score = score[:, 1]
        return (order.key(score) > order.key(jnp.asarray(float(cut), score.dtype))).astype("i4")

    @property
    def _given_ids(self) -> Any:
        return by_row(self._batch.arrays.preds, self._layout.pred_axes)

    @property
    def _label_table(self) -> Any:
        return by_row(self._batch.arrays.labels, self._layout.label_axes or ())

    def _require(self, feature: str) -> None:
        if feature not in self._inputs.uses:
            raise TypeError(f"to read rows.{feature}, name it in Classes(uses=...)")

    def _shaped(self, per_row: Array) -> Array:
        return per_row.reshape(without(self._batch.arrays.preds.shape, self._layout.pred_axes))

    @functools.cached_property
    def _kernel(self) -> Scores:
        arrays = self._batch.arrays
        return Scores(arrays.preds, self._layout.pred_axes[0], arrays.width)

    @property
    def _facts(self) -> dict[str, Array]:
        return self._batch.once((self._layout, "facts"), self._survey)

    def _survey(self) -> dict[str, Array]:
        """One pass over the scores, for all the metrics that read them."""
        readers: list[Any] = [i for i, layout in self._batch.readers if layout == self._layout]
        wanted = set().union(*map(_facts_for, readers))
        if "hit" in wanted and "argmax" not in wanted:
            wanted.add("rank")
        live = self._batch.unmasked(self._layout)
        if not any(reader.soft_labels for reader in readers):
            live &= ~self._bad_label
        facts = survey(self._kernel, self._shaped(self._label_ids), self._shaped(live), wanted)
        return {name: fact.ravel() for name, fact in facts.items()}

    def _read_labels(self) -> tuple[Array, Array]:
        """Ids that are safe to index the scores with, and whether each stands in for a bad one."""
        arrays, layout = self._batch.arrays, self._layout
        ids = wide.to_ids(self._label_table)
        if layout.label_axes and not layout.mask_axes:
            is_one_hot = jnp.all((ids == 0) | (ids == 1), axis=1) & (ids.sum(axis=1) == 1)
            classes = jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
            ids = jnp.where(is_one_hot, jnp.sum(ids * classes, axis=1, dtype=jnp.int32), -1)
        ids = ids.ravel()
        bad = ids < 0
        if self._has_class_axis:
            count = arrays.preds.shape[layout.pred_axes[0]]
            bad |= ids >= (count if arrays.width is None else arrays.width)
        return jnp.where(bad, 0, ids), bad

    def _has_label(self, label: float) -> Array:
        if self._inputs.one_hot:
            return ~self._bad_label & wide.equals(self._label_ids, label)
        return wide.equals(self._label_table, label).ravel()

    def _faults(self) -> dict[Cause, Array]:
        inputs, layout = self._inputs, self._layout
        is_binary = inputs.multilabel or (layout.scores and not self._has_class_axis)
        count = 2 if is_binary else inputs.num_classes
        if count is None and inputs.one_hot:
            count = self._label_table.shape[1]
        last = min(count or inputs._class_limit, 2**31) - 1
        faults = {Cause.BAD_LABEL: self._bad_label | (self._label_ids > last)}
        if inputs.soft_labels:
            faults[Cause.BAD_LABEL] = ~jnp.all((self.labels >= 0) & (self.labels <= 1), axis=1)

        if self._has_class_axis:
            nan, improbable = self._facts["nan"], self._facts.get("improbable")
        elif layout.scores:
            nan, improbable = jnp.isnan(self._scores), (self._scores < 0) | (self._scores > 1)
        else:
            nan, improbable = jnp.isnan(wide.parts(self._given_ids)[0]).ravel(), None
            faults[Cause.BAD_CLASS_ID] = ~nan & ((self._predicted < 0) | (self._predicted > last))
        if improbable is not None and _checks_probabilities(inputs):
            faults[Cause.BAD_PROBABILITY] = improbable
        return faults | {Cause.NAN_PREDICTION: nan}
