"""Per-row statistics of class scores, from as few passes over them as possible. Nothing sorts."""

import dataclasses
from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import order, reduce, sort_keys, wide
from metrix._kernels.log_loss import with_log_loss
from metrix._kernels.scores import Columns, Scores, Stats
from metrix._kernels.window import load
from metrix._util.arrays import bitcast, is_on_host, xp
from metrix._util.typing import AnyArray

_SCORES_AT_ONCE = 2**18


def row_stats(scores: Scores, labels: Array, live: Array, wanted: Collection[str]) -> Stats:
    """Find the `wanted` statistics, and "nan", in one pass. They hold only for `live` rows.

    - "nan": whether any score is NaN.
    - "rank": how many classes come before the label's, ties going to the lower index.
    - "log_loss": minus the log of the label's softmax probability.
    - "improbable": whether any score is outside [0, 1].
    - "argmax": the first class with the highest score. This takes a second pass.
    """

    def on(is_on_cpu: bool) -> Stats:
        return _find(dataclasses.replace(scores, is_on_cpu=is_on_cpu), labels, live, wanted)

    if is_on_host(scores.source):
        return _on_host(scores, labels, wanted)
    if isinstance(scores.source, wide.WordPairs):
        rounded = dataclasses.replace(scores, source=load(scores.source))
        stats = row_stats(rounded, labels, live, set(wanted) - {"rank", "argmax", "log_loss"})
        if "log_loss" in wanted:
            shifted = dataclasses.replace(scores, source=below_top(scores.source, scores.axis))
            stats |= row_stats(shifted, labels, live, {"log_loss"})
        found = _order_of_packed(scores.source, scores.axis, labels)
        return stats | {name: found[name] for name in found if name in wanted}
    if scores.is_on_cpu is not None:
        return _find(scores, labels, live, wanted)
    return dict(lax.platform_dependent(cpu=lambda: on(True), default=lambda: on(False)))


def below_top(logits: wide.WordPairs, axis: int) -> Array:
    """Logits less the highest along an axis, which is taken off before they are rounded."""
    keys = sort_keys.of(logits)
    is_top = sort_keys.equal(keys, sort_keys.greatest(keys, axis))
    words = [xp.where(is_top, x, 0).max(axis, keepdims=True) for x in wide.words(logits)]
    top = wide.WordPairs(xp.stack(words, axis=-1), logits.dtype)
    gap, rounded = wide.subtract(logits, top), load(logits)
    # A gap from an infinity is NaN. Logits that are NaN or minus infinity stay as they are.
    gap = xp.where(is_top, 0, xp.where(xp.isnan(gap), -np.inf, gap))
    return xp.where(xp.isnan(rounded) | wide.equals(logits, -np.inf), rounded, gap)


def _on_host(scores: Scores, labels: AnyArray, wanted: Collection[str]) -> Stats:
    """The same in NumPy. It takes a few rows at a time, so that its temporary arrays stay small."""
    x: AnyArray = scores.source
    x = bitcast(x.words, x.dtype) if isinstance(x, wide.WordPairs) else x
    x = np.moveaxis(x, scores.axis, -1).reshape(-1, scores.count)
    columns = x, labels.reshape(-1, 1), scores.width
    step = max(_SCORES_AT_ONCE // scores.count, 1)
    found = [
        _of_host_rows(wanted, *(each if each is None else each[at : at + step] for each in columns))
        for at in range(0, max(len(x), 1), step)
    ]
    return {
        name: np.concatenate([f[name] for f in found]).reshape(labels.shape) for name in found[0]
    }


def _of_host_rows(wanted: Collection[str], x: AnyArray, labels: AnyArray, width: AnyArray) -> Stats:
    if wide.is_float(x) and x.itemsize < 4:
        x = x.astype(np.float32)  # NumPy is slow with narrower floats.
    ids, first = np.arange(x.shape[1], dtype=np.int32), x.argmax(1, keepdims=True)
    own, top = (xp.take_along_axis(x, at, 1) for at in (labels, first))
    is_class = True if width is None else ids < width[:, None]
    stats: Stats = {"nan": np.isnan(top[:, 0])}  # `argmax` finds the first NaN.
    if "argmax" in wanted:
        stats["argmax"] = first[:, 0].astype(np.int32)
    if "rank" in wanted:
        stats["rank"] = ((x > own) | ((x == own) & (ids < labels))).sum(1, dtype=np.int32)
    if "improbable" in wanted:
        stats["improbable"] = (top[:, 0] > 1) | (x < 0).any(1, where=is_class)
    if "log_loss" in wanted:
        gaps = np.where(x == top, 0, wide.subtract(x, top))
        lead, odds = np.take_along_axis(gaps, labels, 1)[:, 0], np.exp(gaps, order="C")
        np.put_along_axis(odds, labels, 0, 1)  # Without the label's term, a tiny loss is exact.
        others = (odds if width is None else odds * is_class).sum(1)
        loss = np.log1p(others + np.expm1(lead)) - lead
        stats["log_loss"] = np.where(own[:, 0] == -np.inf, np.float32(np.inf), loss)
    return stats


def _order_of_packed(scores: wide.WordPairs, axis: int, labels: Array) -> Stats:
    """Scores that differ in 64 bits may be equal in float32."""
    keys, labels = sort_keys.of(scores), jnp.expand_dims(labels, axis)
    ids, own = lax.broadcasted_iota(jnp.int32, scores.shape, axis), sort_keys.at(keys, labels, axis)
    is_ahead = sort_keys.above(keys, own) | (sort_keys.equal(keys, own) & (ids < labels))
    tops = jnp.where(sort_keys.equal(keys, sort_keys.greatest(keys, axis)), ids, 2**31 - 1)
    return {
        "rank": reduce.alone(reduce.total(is_ahead), axis),
        "argmax": reduce.alone(reduce.minimum(tops), axis),
    }


def _find(scores: Scores, labels: Array, live: Array, wanted: Collection[str]) -> Stats:
    own = scores.pick(labels, is_for_costly_sweep="log_loss" in wanted)
    if not scores.is_on_cpu:  # Otherwise each later kernel may gather them from the scores again.
        own = lax.optimization_barrier(own)

    def jobs(part: Columns) -> dict[str, reduce.Reduction]:
        x, label, found = part.scores, part.number_of(labels), {}
        if "rank" in wanted:
            found["rank"] = reduce.total(_ahead(x, part.spread(own), part.number < label))
        if "improbable" in wanted:
            outside = (order.widen(x) < 0) | (order.widen(x) > 1)
            found["improbable"] = reduce.total(scores.within_width(part, outside, False))
        if "argmax" in wanted:
            found["top"] = reduce.maximum(order.key(x))
        if "log_loss" not in wanted:
            found["nan"] = reduce.total(jnp.isnan(order.widen(x)))
        return found

    if "log_loss" in wanted:
        stats = with_log_loss(scores, jobs, labels, order.widen(own), live)
        stats["nan"] = jnp.isnan(stats["log_loss"])
    else:
        stats = scores.sweep(jobs)
    if "argmax" in wanted:
        stats["argmax"] = _first_with_key(scores, stats["top"])
    flags = {name: stats[name].astype(bool) for name in ("nan", "improbable") if name in stats}
    return stats | flags


def _ahead(x: Array, own: Array, wins_ties: Array) -> Array:
    if wide.is_float(x):
        bar = order.key(own)
        # The maximum changes no key. It keeps LLVM from making three instructions of this choice.
        just_below = jnp.maximum(bar, -np.iinfo(bar.dtype).max) - 1
        return order.key(x) > jnp.where(wins_ties, just_below, bar)
    return jnp.where(wins_ties, x >= own, x > own)


def _first_with_key(scores: Scores, row_key: Array) -> Array:
    def jobs(part: Columns) -> dict[str, reduce.Reduction]:
        x, key = part.scores, part.spread(row_key)
        if wide.is_float(x):
            # Turning the row's key back into bits shares no work with the first pass, which
            # XLA would store.
            either_zero = jnp.where(key == 0, np.iinfo(key.dtype).max, -1).astype(key.dtype)
            wanted = jnp.where(key < 0, np.iinfo(key.dtype).min - key, key)
            matches = order.bits(x) & either_zero == wanted
        else:
            matches = x == key.astype(x.dtype)
        ids = jnp.where(matches, part.base + part.number, np.int32(scores.count - 1))
        return {"first": reduce.minimum(ids)}

    first: Array = scores.sweep(jobs)["first"]
    return first
