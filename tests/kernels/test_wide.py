from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, from_dtype

from metrix._engine.host_memory import packed
from metrix._kernels import limbs, wide

to_ids = jax.jit(wide.to_ids)


@jax.jit
@limbs.in_float64
def parts(x):
    nearest, rest = wide.float64(x)
    return jnp.hstack([limbs.of(nearest), limbs.of(rest + 0 * nearest)]).T


def numbers(dtype):
    if dtype != "f8":
        return arrays(dtype, 4, elements=from_dtype(np.dtype(dtype)) | st.integers(0, 9))
    sizes = st.floats(1e-20, 1e38) | st.integers(0, 2**33).map(float)
    return arrays(dtype, 4, elements=sizes | sizes.map(np.negative))


@pytest.mark.parametrize("dtype", ["f8", "i8", "u8", "i4", "u4"])
@given(data=st.data())
def test_nothing_is_narrowed(dtype, data):
    values = data.draw(numbers(dtype))
    columns = np.array(parts(packed(values)), np.float64).T.tolist()
    assert [sum(map(Fraction, column)) for column in columns] == list(
        map(Fraction, values.tolist())
    )
    wanted = [int(x) if 0 <= x < 2**31 and x == int(x) else -1 for x in values.tolist()]
    assert to_ids(packed(values)).tolist() == wanted


@given(numbers("f8"))
def test_a_tpu_reads_the_same_floats(values):
    values = np.append(values, [0, np.inf, -np.inf, np.nan])
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(wide._from_fields)(wide.pack(values).words), values)
