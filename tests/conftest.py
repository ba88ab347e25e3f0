import os

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "metrix",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("METRIX_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("metrix")
