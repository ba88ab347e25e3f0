import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import logsumexp

import metrix
from metrix._engine import programs
from metrix._engine.placement import Placement
from metrix._kernels.row_stats import row_stats
from metrix._kernels.scores import Scores
from metrix._kernels.window import Window
from metrix.inputs._layout import Arrays

pytestmark = pytest.mark.usefixtures("each_route")

TYPES = ["float32", "bfloat16", "float16", "int8", "int32"]


def jitted_survey():
    @functools.partial(jax.jit, static_argnums=2)
    def run(labels, scores, wanted):
        return row_stats(Scores(scores, 1), labels, jnp.ones(len(labels), bool), wanted)

    return run


# Each keeps the programs of one form of the loss.
survey, survey_elsewhere = jitted_survey(), jitted_survey()


@pytest.fixture(params=["own", "accelerator's"])
def either_form(request, monkeypatch):
    """Runs a test on this backend's form of the loss, and on an accelerator's."""
    if request.param != "own":
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *_, default, **__: default())
        monkeypatch.setitem(globals(), "survey", survey_elsewhere)


@pytest.mark.parametrize("classes", [3, 37])
@pytest.mark.parametrize("dtype", TYPES)
@given(data=st.data())
def test_ranks_are_those_of_a_stable_sort(dtype, classes, data):
    special = [0.0, -0.0, 1e-40, -1e-40, 1e-7, np.inf, -np.inf] if "float" in dtype else [-128, 127]
    elements = st.sampled_from(special) | st.integers(-3, 3)
    scores = data.draw(arrays("f8", (4, classes), elements=elements)).astype(jnp.dtype(dtype))
    labels = data.draw(arrays("i4", 4, elements=st.integers(0, classes - 1)))
    order = np.argsort(-scores.astype("f8"), axis=1, kind="stable")
    facts = survey(labels, scores, ("rank", "argmax"))
    np.testing.assert_array_equal(facts["rank"], np.argmax(order == labels[:, None], axis=1))
    np.testing.assert_array_equal(facts["argmax"], order[:, 0])
    assert not facts["nan"].any()


@pytest.mark.parametrize("wanted", [("rank",), ("argmax",), ("log_loss",), ("rank", "log_loss")])
@pytest.mark.parametrize("classes", [3, 37])
@pytest.mark.usefixtures("either_form")
def test_nan_of_either_sign_is_found_anywhere(wanted, classes):
    scores = np.tile(np.float32([np.inf, -np.inf, *range(classes - 2)]), (2 * classes + 1, 1))
    for row in range(2 * classes):
        scores[row, row // 2] = np.copysign(np.nan, row % 2 - 0.5)
    found = survey(np.full(len(scores), 2, "i4"), scores, wanted)["nan"]
    assert found.tolist() == [True] * 2 * classes + [False]


@pytest.mark.parametrize("classes", [3, 21, 5000])
@pytest.mark.parametrize("spread", [1, 30, 1e4])
@pytest.mark.usefixtures("either_form")
def test_log_loss_keeps_its_digits(rng, spread, classes):
    logits = (rng.normal(size=(64, classes)) * spread + 100).astype("f4")
    labels = np.where(np.arange(64) % 2, logits.argmax(1), 1).astype("i4")
    logits[:, 2][labels != 2] = -np.inf
    gaps = logits.astype("f8") - logits[np.arange(64), labels][:, None]
    gaps[np.arange(64), labels] = -np.inf
    wanted = np.logaddexp(0, logsumexp(gaps, axis=1))
    found = survey(labels, logits, ("log_loss",))["log_loss"]
    np.testing.assert_allclose(found[wanted > 1e-3], wanted[wanted > 1e-3], rtol=1e-6)
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("rows", [(2**14,), (67, 257)])
def test_many_narrow_rows_go_class_by_class(rng, rows):
    ties = rng.integers(-3, 4, size=(*rows, 7)).astype("f4")
    labels, live = rng.integers(7, size=rows, dtype="i4"), np.ones(rows, bool)

    def kernel(x):
        """With two axes of rows, the scores lie in a longer buffer, as a chunk's do."""
        source = x if len(rows) == 1 else Window(jnp.pad(x.ravel(), (3, 0)), 3, x.shape)
        return Scores(source, len(rows), is_on_cpu=True)

    assert kernel(ties).unrolled_run
    run = jax.jit(lambda x: row_stats(kernel(x), labels, live, {"rank", "argmax", "log_loss"}))

    # The last three need the second pass: for an overflow, an infinite logit and a NaN.
    first = (*[0] * len(rows), labels.flat[0])
    for scale, odd_one in [(1, -0.0), (0.3, 25), (100, 0), (1, -np.inf), (1, np.nan)]:
        logits = ties * np.float32(scale)
        logits[first] = odd_one
        found, exact = run(logits), logits.astype("f8")
        is_label, is_fine = np.arange(7) == labels[..., None], ~np.isnan(logits).any(-1)
        others = logsumexp(np.where(is_label, -np.inf, exact), axis=-1)
        with np.errstate(invalid="ignore"):
            loss = np.logaddexp(0, others - exact[is_label].reshape(rows))
        np.testing.assert_allclose(found["log_loss"], loss, rtol=1e-5, atol=1e-37)
        np.testing.assert_array_equal(found["nan"], ~is_fine)
        order = np.argsort(-exact, axis=-1, kind="stable")[is_fine]
        ranks = np.argmax(order == labels[is_fine][:, None], axis=1)
        np.testing.assert_array_equal(np.asarray(found["rank"])[is_fine], ranks)
        np.testing.assert_array_equal(np.asarray(found["argmax"])[is_fine], order[:, 0])


@pytest.mark.usefixtures("either_form")
def test_log_loss_of_infinite_logits():
    inf = np.inf
    logits = np.float32([[inf, 0, 1], [inf, inf, 1], [0, inf, 1], [-inf, 0, 1], [-inf, -inf, -inf]])
    found = survey(np.zeros(5, "i4"), logits, ("log_loss",))["log_loss"]
    np.testing.assert_allclose(found, [0, np.log(2), inf, inf, inf], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "shape"), [*((dtype, (256, 4096)) for dtype in TYPES), ("bfloat16", (4, 64, 4096))]
)
def test_a_composite_makes_no_temporary_the_size_of_the_scores(dtype, shape):
    members = [metrix.Accuracy(), metrix.TopKAccuracy(5), metrix.Perplexity(from_logits=True)]
    members += [metrix.CrossEntropy(from_logits=True), metrix.NegativeLogLikelihood()]
    if len(shape) == 3:
        members.append(metrix.Recall(num_classes=4096))
    specs = tuple(member._store.spec for member in members)
    batch = Arrays(jax.ShapeDtypeStruct(shape[:-1], "i4"), jax.ShapeDtypeStruct(shape, dtype))
    program = programs.update(tuple(map(programs.Reader, specs)), Placement.default())
    compiled = program.lower([spec.pack(spec.empty) for spec in specs], batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < np.prod(shape) / 2


@pytest.mark.parametrize("classes", [50_257, 50_021])  # The second is prime.
@pytest.mark.usefixtures("either_form")
def test_a_long_tail_of_classes_is_not_rounded_away(rng, classes):
    logits = (-1.8 * np.log(np.arange(1, classes + 1)) + rng.normal(0, 0.3, (16, classes))).astype(
        "f4"
    )
    labels = np.int32([*2 ** np.arange(15), classes - 1])
    own = logits[np.arange(16), labels]
    facts = survey(labels, logits, ("log_loss", "rank", "argmax"))
    np.testing.assert_allclose(
        facts["log_loss"], logsumexp(logits.astype("f8"), axis=1) - own, 1e-6
    )
    np.testing.assert_array_equal(facts["argmax"], logits.argmax(1))
    ahead = (logits > own[:, None]) | (logits == own[:, None]) & (
        np.arange(classes) < labels[:, None]
    )
    np.testing.assert_array_equal(facts["rank"], ahead.sum(1))
