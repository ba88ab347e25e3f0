"""Bias-corrected rounding, against the GPTQ that it is a short cut for."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from metrix.quant._kernels.bias_correction import bias_corrected
from metrix.quant._kernels.formats import FORMATS
from metrix.quant._kernels.gptq import gptq


@given(
    st.integers(0, 1000),
    st.sampled_from(["int8", "uint4", "float8_e4m3fn"]),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 4]),
    st.sampled_from([16, 40]),
)
def test_it_is_gptq_for_the_gram_matrix_of_its_directions(seed, name, groups, count, block_size):
    random = np.random.default_rng(seed)
    matrices = random.standard_normal((3, 40, 50), "f4")
    directions = random.standard_normal((count, groups, 40), "f4")
    gram = np.einsum("kgi,kgj->gij", directions, directions, dtype="f8")
    # The paper's GPTQ adds a hundredth of the mean diagonal, which brings this to the identity.
    rest = (1 - np.trace(gram, axis1=1, axis2=2) / 40 / 100) / 1.01
    gram += rest[:, None, None] * np.eye(40)
    wanted = gptq(matrices, gram, FORMATS[name], block_size, version=1)
    found = bias_corrected(matrices, directions, FORMATS[name], block_size)
    assert np.mean(np.asarray(found.codes) == np.asarray(wanted.codes)) > 0.98
