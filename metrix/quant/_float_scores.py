"""The float model's metrics, which travel with its statistics."""

import dataclasses
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class FloatScores:
    values: dict[str, Any]

    def merge(self, other: Self) -> Self:
        return type(self)({})

    def encode(self) -> dict[str, Any]:
        return {}

    @classmethod
    def decode(cls, document: dict[str, Any]) -> Self:
        return cls({})
