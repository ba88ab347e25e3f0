"""Does the sums that many accumulators need over a batch's rows in one pass.

On a GPU each reduction costs a launch and a read, and on a CPU it costs compile time. So a summary
is written as a generator, which yields the totals that it needs and is sent their results.
`run_together` advances all such generators in step, with one reduction for each step.
"""

import collections
import functools
import math
from collections.abc import Generator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from metrix._kernels import limbs, reduce, totals
from metrix._util.typing import AnyArray, Shape

T = TypeVar("T")

# Up to this many values are added one by one, in three limbs.
_MAX_EXACT_ROWS = 8192
# No partial sum of a block has more than 16 terms, which keeps it within 1e-6 at the very worst.
_BLOCK, _SHORT_BLOCKS = (128,), (8, 16)


class Total(NamedTuple):
    """A reduction along the first axis, over all rows or over each segment of them.

    Attributes:
        kind: "count" counts flags. "sum" adds values to within 1e-6 of the sum of their sizes, and
            "exact sum" loses nothing when they cancel. These three give limbs. "max" gives the
            greatest of int32 values.
        parts: the values. Those of a sum may come as several arrays that add up to them.
        segments: the segments, if any.
    """

    kind: Literal["count", "sum", "exact sum", "max"]
    parts: tuple[Array, ...]
    segments: totals.Segments | None = None


Steps: TypeAlias = Generator[Sequence[Total], Sequence[Array], T]


def run(steps: Steps[T]) -> T:
    result: T = run_together([steps])[0]
    return result


def run_together(generators: Sequence[Steps[Any]], is_on_cpu: bool | None = None) -> list[Any]:
    """What each generator returns. `is_on_cpu` is None if the platform is not known yet."""
    results: list[Any] = [None] * len(generators)
    answers: dict[int, Any] = dict.fromkeys(range(len(generators)))
    while answers:
        asked = {}
        for index, answer in answers.items():
            try:
                asked[index] = generators[index].send(answer)
            except StopIteration as stop:
                results[index] = stop.value
        found = iter(_compute([total for each in asked.values() for total in each], is_on_cpu))
        answers = {index: [next(found) for _ in each] for index, each in asked.items()}
    return results


def _compute(wanted: Sequence[Total], is_on_cpu: bool | None) -> list[Array]:
    keys = [(each.kind, id(each.segments), *map(id, each.parts)) for each in wanted]
    found: dict[object, Array] = {}
    by_length: dict[int, dict[object, Total]] = collections.defaultdict(dict)
    for key, total in dict(zip(keys, wanted, strict=True)).items():
        first = total.parts[0]
        is_long_exact = total.kind == "exact sum" and len(first) > _MAX_EXACT_ROWS
        if total.segments is None and first.ndim == 1 and len(first) and not is_long_exact:
            by_length[len(first)][key] = total
        else:
            found[key] = _alone(total)
    for alike in by_length.values():
        found.update(zip(alike, _together(list(alike.values()), is_on_cpu), strict=True))
    return [found[key] for key in keys]


def _alone(total: Total) -> Array:
    if total.kind == "count":
        return totals.count(total.parts[0], total.segments)
    if total.kind != "max":
        return totals.exact_sum(total.parts, total.segments)
    if total.segments is None:
        return reduce.alone(reduce.maximum(total.parts[0]), 0)
    return jax.ops.segment_max(total.parts[0], *total.segments)


def _together(wanted: Sequence[Total], is_on_cpu: bool | None) -> list[Array]:
    """Totals of vectors of one length. Long ones are first reduced in blocks, in plain float32."""
    rows = len(wanted[0].parts[0])
    has_many_sums = rows > _MAX_EXACT_ROWS and sum(total.kind == "sum" for total in wanted) > 1
    if has_many_sums and is_on_cpu is None:
        on_cpu, elsewhere = (functools.partial(_together, wanted, each) for each in (True, False))
        return list(lax.platform_dependent(cpu=on_cpu, default=elsewhere))
    jobs = [_job(total, in_limbs=rows <= _MAX_EXACT_ROWS) for total in wanted]
    if rows > _MAX_EXACT_ROWS:
        # A CPU vectorizes along a block only for one float sum, but across short blocks for any.
        for shape in [_SHORT_BLOCKS] * 2 if has_many_sums and is_on_cpu else [_BLOCK]:
            jobs = _in_blocks(jobs, shape)
        jobs = [
            _in_limbs(job.operand) if total.kind == "sum" else job
            for total, job in zip(wanted, jobs, strict=True)
        ]
    if rows <= 2**24:  # A float32 holds such counts, and converting each later would take a kernel.
        jobs = [
            job._replace(operand=job.operand.astype(np.float32)) if total.kind == "count" else job
            for total, job in zip(wanted, jobs, strict=True)
        ]
    while (length := len(jax.tree.leaves(jobs[0].operand)[0])) > _MAX_EXACT_ROWS * 4:
        jobs = _in_blocks(jobs, (_MAX_EXACT_ROWS,))
    if length == 1:
        results = jax.tree.map(lambda x: x.reshape(()), [job.operand for job in jobs])
    else:
        results = reduce.fused(jobs, 0)
    return list(map(_finished, wanted, results))


def _finished(total: Total, result: AnyArray) -> Array:
    if total.kind == "count":
        return limbs.from_float(result) if result.dtype == np.float32 else limbs.from_int(result)
    return jnp.asarray(result) if total.kind == "max" else limbs.stack(*result)


def _job(total: Total, *, in_limbs: bool) -> reduce.Reduction:
    if total.kind in ("count", "max"):
        return (reduce.total if total.kind == "count" else reduce.maximum)(*total.parts)
    return _in_limbs(*total.parts) if in_limbs else reduce.total(totals.join(total.parts))


def _in_blocks(jobs: Sequence[reduce.Reduction], shape: Shape) -> list[reduce.Reduction]:
    """The same jobs, once whole blocks of this shape have been reduced along their first axis."""
    operands = [job.operand for job in jobs]
    whole = len(jax.tree.leaves(operands)[0]) // math.prod(shape) * math.prod(shape)
    blocks = jax.tree.map(lambda x: lax.slice(x, (0,), (whole,)).reshape(-1, *shape), operands)
    results = reduce.fused([j._replace(operand=x) for j, x in zip(jobs, blocks, strict=True)], 1)
    results = jax.tree.map(lambda x, rows: _then(x.ravel(), rows[whole:]), results, operands)
    return [job._replace(operand=x) for job, x in zip(jobs, results, strict=True)]


def _then(first: Array, rest: Array) -> Array:
    return lax.concatenate([first, rest], 0) if len(rest) else first


def _in_limbs(*parts: Array) -> reduce.Reduction:
    high, middle, *rest = *parts, *[lax.full_like(parts[0], 0)] * (limbs.LIMBS - len(parts))
    return reduce.Reduction((high, middle, totals.join(rest)), _add_limbs, (0, 0, 0))


def _add_limbs(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array, Array]:
    """Each limb gathers the rounding errors of the one above it (Ogita, Rump and Oishi, 2005)."""
    high, high_error = _two_sum(a[0], b[0])
    # The error of an infinite sum is NaN, and means nothing.
    high_error = lax.select(lax.is_finite(high), high_error, lax.full_like(high, 0))
    middle, middle_error = _two_sum(a[1], b[1])
    middle, carry_error = _two_sum(middle, high_error)
    return high, middle, lax.add(lax.add(a[2], b[2]), lax.add(middle_error, carry_error))


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's sum and its rounding error. `jax.lax` traces it faster than the operators would."""
    total = lax.add(a, b)
    from_b = lax.sub(total, a)
    return total, lax.add(lax.sub(a, lax.sub(total, from_b)), lax.sub(b, from_b))
