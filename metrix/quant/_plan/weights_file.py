"""The safetensors file of a quantized model's packed weights, with its plan in the metadata."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metrix._util.extras import require
from metrix._util.files import PathLike, replacing
from metrix._util.typing import HostArray
from metrix.quant import _stored
from metrix.quant._layers import Layer
from metrix.quant._plan.plan import Plan
from metrix.quant._stored import Json, check, field, real

_KEY = "metrix"


class WeightsFile(NamedTuple):
    """What the file holds.

    `parameters` describes the model's other arrays, such as its biases. In version 1, `samples` has
    a few float values of each of those, and of each layer's weight.
    """

    plan: Plan
    parameters: tuple[Layer, ...]
    samples: Mapping[str, Sequence[float]]
    arrays: Mapping[str, HostArray]

    def write(self, path: PathLike) -> None:
        safetensors = require("safetensors.numpy", extra="safetensors")
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        document = _stored.header("weights") | {
            "crc32": _crc32(arrays),
            "plan": json.loads(self.plan._to_json()),
            "parameters": [_stored.encode_layer(each) for each in self.parameters],
        }
        with replacing(path) as draft:
            draft.write_bytes(safetensors.save(arrays, {_KEY: _stored.sealed(document)}))

    @classmethod
    def read(cls, path: PathLike) -> "WeightsFile":
        """Read a file, or raise a `ValueError` that says what is wrong with it."""
        safetensors = require("safetensors", extra="safetensors")

        def decode(document: dict[str, Json]) -> WeightsFile:
            if document["version"] > 1:
                _stored.check_seal(document)
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
            check(document.get("crc32") == _crc32(arrays), "its arrays fail their checksum")
            plan = _stored.parse(json.dumps(document.get("plan")), path, "plan", Plan._decode)
            parameters = map(_stored.decode_layer, field(document, "parameters", list))
            sampled = field({"samples": {}} | document, "samples", dict)
            samples = {
                name: [real(value, name, largest=1e39) for value in field(sampled, name, list)]
                for name in sampled
            }
            return cls(plan, tuple(parameters), samples, arrays)

        Path(path).open("rb").close()  # Python's errors name the path and the cause.
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                text = (file.metadata() or {}).get(_KEY, "{}")
                return _stored.parse(text, path, "weights", decode)
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"{path} is cut short, or is not a metrix weights file: {error}"
            ) from None


def _crc32(arrays: Mapping[str, HostArray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), checksum))
    return checksum
