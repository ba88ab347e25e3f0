"""What a report was measured on, in words and hashes, so that it can serve as evidence."""

import hashlib
import platform
import sys

from metrix._models import Model

_LIBRARIES = {
    "jax": "jax",
    "numpy": "numpy",
    "torch": "torch",
    "transformers": "transformers",
    "torchao": "torchao",
    "onnxruntime": "onnxruntime",
    "llama_cpp": "llama-cpp-python",
}


def of_model(model: Model) -> str:
    """Its name, with the SHA-256 of each file that holds it."""
    hashes = []
    for path in model.files if model.is_in_files else ():
        with path.open("rb") as file:
            name = f" of {path.name}" if len(model.files) > 1 else ""
            hashes.append(f"SHA-256{name} {hashlib.file_digest(file, 'sha256').hexdigest()}")
    return "; ".join([model.title, *hashes])


def versions() -> str:
    """Those of metrix, Python, and the libraries that have been imported to run models."""
    found = [f"metrix {sys.modules['metrix'].__version__}", f"Python {platform.python_version()}"]
    for module, name in _LIBRARIES.items():
        if version := getattr(sys.modules.get(module), "__version__", None):
            found.append(f"{name} {version}")
    return f"{', '.join(found)}, on {platform.system()} {platform.machine()}"
