"""Reads checkpoints of version 1, whose metrics had other defaults and kept other arrays."""

import re
from typing import Any

import numpy as np

from metrix._kernels import limbs, verbatim
from metrix._util.typing import HostArray

_RETRIEVAL = ("NDCG", "MRR", "MeanAveragePrecision", "PrecisionAtK", "RecallAtK", "HitRate")
# For each class, the arguments that it did not take then, with the values that act as it did.
_NEW_ARGUMENTS: dict[str, dict[str, object]] = {
    **{name: {"ties": "first"} for name in _RETRIEVAL},
    **{name: {"pooled": True} for name in ("R2", "ExplainedVariance")},
    **{name: {"segmented": True} for name in ("WER", "BLEU")},
}
_RETRIEVAL_KIND = re.compile(rf"(?<!custom )\b({'|'.join(_RETRIEVAL)})\(([^()]*)\)")


def config(stored: Any) -> Any:
    """A config that makes the metric act as it did. Configs hold every argument of their time."""
    if not isinstance(stored, dict):
        return list(map(config, stored)) if isinstance(stored, list) else stored
    found = {key: config(value) for key, value in stored.items()}
    if isinstance(name := found.get("metric"), str) and not found.get("num_outputs"):
        found |= _NEW_ARGUMENTS.get(name, {})
    if found.get("average") == "auto" and (found.get("num_classes") or found.get("class_names")):
        found["average"] = "macro"
    return found


def kind(stored: str, wanted: str) -> str:
    """A member's kind as it is spelled today, where arguments at their defaults are left out.

    It may go on under either rule for ties, since the rows that it holds keep their values.
    """

    def respelled(match: re.Match[str]) -> str:
        given = set(filter(None, match[2].split(", ")))
        given = given - {"empty='zero'"} if "empty='zero'" in given else given | {"empty='skip'"}
        given |= {"ties='first'"} if "ties='first'" in wanted else set()
        return f"{match[1]}({', '.join(sorted(given))})"

    return _RETRIEVAL_KIND.sub(respelled, stored)


def array(stored: HostArray | None, name: str, like: HostArray, metric: type) -> HostArray | None:
    """One of a member's arrays as it is kept today. `like` is the same of an empty state."""
    family = {each.__name__ for each in metric.__mro__}
    if stored is None:
        if "Ranking" not in family or not re.search(r"\.(spans|top)\.\w+$", name):
            return None
        # The rows themselves were not kept, so they can never all be at hand again.
        return np.full_like(like, np.inf) if name.endswith(("count", "floor")) else np.array(like)
    if not name.endswith("blocks.0"):
        return stored
    values = stored[:, :-2].view(np.float32)
    if "Ranking" in family:
        columns = [values[:, :2], verbatim.encode_on_host(values[:, 2:])]
    elif "DetectionAP" in family:  # Equal scores were ranked by their order within each picture.
        no_digits = np.zeros((len(values), 2), np.float32)
        columns = [values[:, :2], no_digits, -values[:, 2:3] * np.float32(2.0**-120), values[:, 2:]]
    else:
        numbers = np.hsplit(values, values.shape[1] // limbs.LIMBS)
        columns = [verbatim.encode_on_host(limbs.to_host_float(x)[:, None]) for x in numbers]
    return np.hstack([*(each.view(np.uint32) for each in columns), stored[:, -2:]])


def with_folds(stored: dict[str, HostArray], prefix: str, count: int) -> None:
    """Replace a `Bootstrap`'s Poisson resamples by `count` folds that spread as they did.

    Each fold is an equal share of the whole, plus a resample's scaled deviation from their mean.
    """
    old = {
        name: stored.pop(name) for name in list(stored) if name.startswith(f"{prefix}.replicates")
    }
    for name, resamples in old.items():
        whole = stored[name.replace(f"{prefix}.replicates", f"{prefix}.whole")]
        folds = np.broadcast_to(whole, (count, *whole.shape))
        if name.endswith(".limbs"):
            total, drawn = limbs.to_host_float(whole), limbs.to_host_float(resamples[:count])
            gaps = (drawn - drawn.mean(axis=0)) / np.sqrt(count - 1)
            is_centre = name.endswith(".centre.limbs")
            # Moments merge by their weights, which must not be negative.
            is_even = not is_centre and name.replace(".weight.", ".centre.") in old.keys() - {name}
            shares = total + gaps * count if is_centre else total / count + gaps * (not is_even)
            folds = limbs.of(shares)
        stored[name.replace(f"{prefix}.replicates", f"{prefix}.folds.parts")] = np.array(folds)
    weight = limbs.to_host_float(stored.pop(f"{prefix}.weights.limbs")).mean()
    stored[f"{prefix}.folds.weights.limbs"] = limbs.of(np.full(count, weight / count))
    for name in ("has_clusters", "clock"):
        stored[f"{prefix}.folds.{name}"] = np.zeros((), np.float32)
    del stored[f"{prefix}.clock.digits"]
