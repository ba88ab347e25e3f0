"""Finding, naming and swapping the layers of JAX callables."""

import collections
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import metrix
from metrix import quant
from metrix._models import as_model
from metrix.quant._backends import as_quantizable

pytestmark = pytest.mark.usefixtures("quick_compiles")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 8)).astype(np.float32)
STACK = jnp.asarray(RNG.normal(size=(3, 8, 8)).astype(np.float32) / 3)
W, V = STACK[0], STACK[1]
PARAMS = {"hidden": {"w": W}, "head": {"w": V}}


def names(function, x=X):
    return [layer.name for layer in as_quantizable(function).layers(x)]


def products(jaxpr):
    """The operand and result types of every matrix product and convolution."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield tuple(var.aval.dtype.name for var in (*equation.invars, *equation.outvars))
        for option in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner := getattr(option, "jaxpr", option), "eqns"):
                yield from products(inner)


def quantized_closely(function, x=X):
    """Calibrate and quantize; every product is then in int8, and the outputs are close."""
    stats = quant.collect_statistics(function, [x])
    int8 = quant.quantize_model(function, stats, activations="int8")
    assert set(products(jax.make_jaxpr(int8)(x).jaxpr)) == {("int8", "int8", "int32")}
    for got, expected in zip(*map(jax.tree.leaves, (int8(x), function(x))), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert np.linalg.norm(got - expected) <= 0.05 * np.linalg.norm(expected)
    return stats


def mlp(params, x):
    return jax.nn.relu(x @ params["hidden"]["w"]) @ params["head"]["w"]


class Holder:
    def __init__(self, params):
        self._params = params

    def __call__(self, x):
        return mlp(self._params, x)


def closure(weights):
    return lambda x: mlp(weights, x)


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(mlp, PARAMS),
        jax.tree_util.Partial(mlp, PARAMS),
        jax.jit(functools.partial(mlp, PARAMS)),
        functools.partial(jax.jit(mlp), PARAMS),
        lambda x: mlp(PARAMS, x),
        lambda x, p=PARAMS: mlp(p, x),
        jax.vmap(closure(PARAMS)),
        closure(jax.tree.map(np.array, PARAMS)),
        closure(jax.tree.map(lambda w: np.array(w, np.float64), PARAMS)),
        Holder(PARAMS),
        Holder(PARAMS).__call__,
    ],
)
def test_names_do_not_depend_on_the_wrapping(function):
    assert names(function) == ["hidden", "head"]


def test_names_of_lists_reused_derived_and_unreachable_weights():
    layers, pair = [W, V], collections.namedtuple("Pair", "up down")(np.array(W), np.array(V))
    assert names(lambda x: x @ layers[1] @ layers[0]) == ["layers.1", "layers.0"]
    assert names(lambda x: x @ pair.down.T @ pair.up[:, :3]) == ["down", "up"]
    assert names(lambda x: x @ W @ W @ W.T) == ["W", "W#2", "W#3"]
    assert names(lambda x: x @ (W / jnp.linalg.norm(W, axis=0) + V[:, :1] @ V[:1])) == ["W"]
    assert names(lambda x: x @ np.eye(8) @ np.tri(8)) == ["linear_0", "linear_1"]


def test_two_models_with_the_same_paths_keep_their_roots():
    teacher, student = {"params": {"fc": W}}, {"params": {"fc": V}}
    both = names(lambda x: x @ teacher["params"]["fc"] - x @ student["params"]["fc"])
    assert both == ["teacher.params.fc", "student.params.fc"]


def test_what_only_looks_like_a_layer():
    def model(x):
        _ = x @ V  # Nothing reads it.
        grown = jax.image.resize(x, (6, 16), "linear")
        return grown @ grown.T, jnp.einsum("bi,j->bij", x, W[0]), x @ W

    assert names(model) == ["W"]
    assert "as in attention or resizing (2)" in as_quantizable(model).remarks(X)[0]


@jax.custom_jvp
def with_jvp(x, w):
    return jnp.tanh(x @ w)


@jax.custom_vjp
def with_vjp(x, w):
    return x @ w


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), tangents[0]))
with_vjp.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, None))


def test_inside_jit_custom_derivatives_and_remat():
    inner = jax.jit(jax.checkpoint(lambda x: with_vjp(with_jvp(x, W), V)))
    assert quantized_closely(lambda x: {"y": inner(x)}).layers == ("W", "V")


def test_a_scan_over_time_has_one_range_for_all_steps():
    def rnn(x):
        steps = jnp.stack([x, 2 * x, 3 * x])
        return lax.scan(lambda h, x: (jnp.tanh(h @ V + x),) * 2, 0 * x, steps @ W, reverse=True)

    stats = quantized_closely(rnn)
    assert stats.layers == ("W", "V")
    assert stats.counts("V") == (3 * X.size, X.size, 0)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_layers_has_a_range_for_each(reverse):
    def deep(x):
        return lax.scan(lambda h, w: (10 * h @ w, h), x, STACK, reverse=reverse)

    stats = quantized_closely(deep)
    assert stats.layers == ("STACK.0", "STACK.1", "STACK.2")[:: -1 if reverse else 1]
    assert stats.range(stats.layers[-1])[1] > 30 * stats.range(stats.layers[0])[1]
    mixed = quant.quantize_model(deep, stats, ignore="STACK.1")
    assert list(mixed.precisions.values()) == ["int8", "float32", "int8"]
    assert mixed.weight_bytes() < STACK.nbytes


def test_a_counted_loop_that_indexes_its_layers():
    stats = quantized_closely(lambda x: lax.fori_loop(0, 3, lambda i, h: h @ STACK[i], x))
    assert stats.layers == ("STACK.0", "STACK.1", "STACK.2")


def test_each_branch_sees_only_the_batches_that_take_it():
    def model(x):
        return lax.cond(x[0, 0] > 0, lambda: x @ W, lambda: x @ V)

    stats = quant.collect_statistics(model, [abs(X), abs(X)])
    assert [stats.counts(name).total for name in ("W", "V")] == [2 * X.size, 0]
    assert [
        it.activations for it in quant.quantize_model(model, stats).plan.layers if it.name == "V"
    ] == [None]
    int8 = quant.quantize_model(model, stats, activations="int8")
    assert int8.float_layers == {"V": "calibration never reached it"}
    np.testing.assert_allclose(int8(-abs(X)), model(-abs(X)), atol=1e-5)
    assert 0 < abs(int8(abs(X)) - model(abs(X))).max() < 0.05
    with pytest.raises(ValueError, match="never reached"):
        stats.range("V")


def test_layers_in_the_body_and_the_test_of_a_while_loop():
    def model(x):
        def going(state):
            return (state[0] < 2) & ((state[1] @ V).max() < 1e9)

        return lax.while_loop(going, lambda s: (s[0] + 1, s[1] @ s[2], s[2]), (0, x, W))[1]

    stats = quantized_closely(model)
    assert [stats.counts(name).total for name in ("W", "V")] == [2 * X.size, 3 * X.size]


def test_examples_leave_a_vmapped_while_loop_at_different_times():
    def one(x):
        turns = jnp.where(x[0] > 0, 1, 3)
        return lax.while_loop(lambda s: s[0] < turns, lambda s: (s[0] + 1, W @ s[1]), (0, x))

    quantized_closely(jax.vmap(one))


def test_products_out_of_reach_are_reported():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    whole = jax.sharding.PartitionSpec()
    sharded = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=whole, out_specs=whole)
    int8 = quant.quantize_model(lambda x: sharded(x @ W, V))
    np.testing.assert_allclose(int8(X), X @ W @ V, atol=0.05)
    assert "shard_map" in str(int8)


def test_side_effects_survive():
    calls = []

    def model(x):
        jax.debug.callback(calls.append, W[0, 0])
        return x @ W

    int8 = quant.quantize_model(model)
    int8(X), int8(X), jax.effects_barrier()
    assert len(calls) == 2


def test_a_model_that_jax_cannot_trace_runs_but_has_no_layers():
    model = as_quantizable(lambda x: np.asarray(x) @ np.asarray(W))
    assert metrix.compare(model, quant.quantize_model(lambda x: x @ W), [X]).snr_db > 30
    assert as_model(model).weight_bytes(X) is None
    with pytest.raises(TypeError, match=r"must work under jax\.jit"):
        model.layers(X)


def test_traced_weights_are_refused():
    with pytest.raises(TypeError, match="quantize the model outside jit"):
        jax.jit(lambda w: quant.quantize_model(lambda x: x @ w)(X))(W)


@pytest.fixture
def quiet_libraries():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Their own, about JAX.
        yield


PICTURES = RNG.normal(size=(4, 6, 6, 2)).astype(np.float32)


def filled(shapes):
    """Weights from NumPy, since each of JAX's initializers takes long to compile."""

    def fill(leaf):
        is_array = isinstance(leaf, jax.ShapeDtypeStruct)
        return jnp.asarray(RNG.uniform(0.1, 0.5, leaf.shape), leaf.dtype) if is_array else leaf

    return jax.tree.map(fill, shapes)


def test_flax_linen(quiet_libraries):
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3))(x))
            x = nn.ConvTranspose(2, (2, 2), strides=2, name="up")(nn.relu(x))
            return nn.Dense(3)(x.mean((1, 2)))

    variables = filled(jax.eval_shape(Net().init, jax.random.key(0), PICTURES))
    expected = ["Conv_0", "up", "Dense_0"]
    stats = quantized_closely(functools.partial(Net().apply, variables), PICTURES)
    assert list(stats.layers) == names(Net().bind(variables), PICTURES) == expected


@pytest.mark.usefixtures("needs_nnx")
def test_flax_nnx(quiet_libraries):
    nnx = pytest.importorskip("flax.nnx")

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.head = nnx.Sequential(nnx.relu, nnx.Linear(8, 3, rngs=rngs))

        def __call__(self, x):
            return self.head(self.attention(x))

    structure, state = nnx.split(nnx.eval_shape(lambda: Net(nnx.Rngs(0))))
    net, x = nnx.merge(structure, filled(state)), abs(X).reshape(2, 3, 8)
    int8 = quant.quantize_model(net)
    np.testing.assert_allclose(int8(x), net(x), rtol=0.05)
    parts = [f"attention.{part}" for part in ("query", "key", "value", "out")]
    assert list(int8.precisions) == [*parts, "head.layers.1"]


def test_equinox(quiet_libraries):
    eqx = pytest.importorskip("equinox")

    def build(key):
        conv, linear = eqx.nn.Conv2d(6, 3, 2, key=key), eqx.nn.Linear(15, 4, key=key)
        return eqx.nn.Sequential([conv, eqx.nn.Lambda(jnp.ravel), linear])

    net = filled(eqx.filter_eval_shape(build, jax.random.key(0)))
    stats = quantized_closely(jax.vmap(net), PICTURES)
    wrapped = eqx.filter_jit(eqx.filter_vmap(net))
    assert list(stats.layers) == names(wrapped, PICTURES) == ["layers.0", "layers.2"]
