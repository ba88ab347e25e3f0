import contextlib
import gc
import os
import tempfile

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from metrix._engine import numpy_route
from tests import routes

jax.config.update("jax_num_cpu_devices", 8)
# Several workers share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Some tests import onnxruntime before metrix.
os.environ["KERAS_BACKEND"] = "jax"
os.environ["KERAS_HOME"] = f"{tempfile.gettempdir()}/metrix-keras"

settings.register_profile(
    "metrix",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("METRIX_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("metrix")


@pytest.fixture(scope="module", autouse=True)
def _freeze_what_earlier_modules_left():
    """JAX keeps millions of objects for its programs, which each collection would walk again."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _models_multiply_in_float32(request):
    """A GPU rounds a model's products to TensorFloat. Metrics must be right without this help."""
    has_models = request.path.parent.name in ("cli", "models", "quant", "scoring")
    jax.config.update("jax_default_matmul_precision", "highest" if has_models else None)


@pytest.fixture(autouse=True)
def _forget_what_numpy_has_cost():
    """Otherwise a test's route would depend on the tests before it."""
    numpy_route._spent_without.cache_clear()


@pytest.fixture
def xla_route():
    """Takes even the shortest stream to XLA."""
    with routes.forced("xla"):
        yield


@pytest.fixture(params=["numpy", "xla"])
def each_route(request):
    with routes.forced(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def needs_nnx():
    """Flax NNX uses private parts of JAX, so it may not import beside the newest one."""
    pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that JAX compiles."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.clear_event_listeners()


@pytest.fixture(scope="module")
def quick_compiles():
    """Halves the time of tests that compile much and run little. Tests of rounding go without."""
    plainer = {"xla_cpu_use_fusion_emitters": False}
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Not every release has the option.
            jax.jit(lambda: 0, compiler_options=plainer)()
            patch.setattr("metrix._engine.placement._CPU_OPTIONS", plainer)
        yield
    jax.config.update("jax_disable_most_optimizations", False)
