"""The counts behind `make gpu-check`, on programs for the CPU whose structure is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.hlo import Module


def own_scores(x, ids):
    return jnp.take_along_axis(x, ids[:, None], 1).astype(float) * 2


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (own_scores, (0, 0, 0)),
        (lambda x, ids: x[-1:, -1:] + 1, (0, 0, 0)),
        (lambda x, ids: x[1:] + 1, (1, 0, 0)),
        (lambda x, ids: (x + 1, own_scores(x, ids)), (1, 0, 0)),
        (lambda x, ids: (x.max(1), x.reshape(-1).min()), (2, 0, 0)),
        (lambda x, ids: jax.lax.cond(ids[0] > 0, jnp.sort, jnp.cumsum, ids), (0, 1, 0)),
        (lambda x, ids: jax.pure_callback(np.negative, ids, ids), (0, 0, 1)),
    ],
)
def test_reads_branches_and_round_trips(function, counts):
    operands = jax.device_put((np.ones((8, 16), "f4"), np.zeros(8, "i4")), jax.devices("cpu")[0])
    module = Module(jax.jit(function, keep_unused=True).lower(*operands).compile().as_text())
    assert (module.full_reads(0), module.branches(), module.round_trips()) == counts
    assert module.launches() >= max(1, counts[0])
