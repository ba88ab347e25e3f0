"""The work of `score_runs`, as each peer would do it. A peer is imported when it is used."""

import jax
import jax.numpy as jnp

from benchmarks.tensors import TORCH_DEVICE


def with_torcheval(batches, work):
    import torcheval.metrics

    def make(k):
        return torcheval.metrics.Mean() if k == "ce" else torcheval.metrics.MulticlassAccuracy(k=k)

    return _with_torch(batches, work, make)


def with_torchmetrics(batches, work):
    import torchmetrics.classification

    classes = batches[0][1].shape[-1]

    def make(k):
        if k == "ce":
            return torchmetrics.MeanMetric(nan_strategy="disable")
        return torchmetrics.classification.MulticlassAccuracy(
            classes, top_k=k, average="micro", validate_args=False
        )

    return _with_torch(batches, work, make)


def _with_torch(batches, work, make):
    import torch

    tensors = [(labels.flatten(), scores.flatten(0, -2)) for labels, scores in batches]
    members = [make(k).to(TORCH_DEVICE) for k in work]

    @torch.inference_mode()
    def run():
        for member in members:
            member.reset()
        for labels, scores in tensors:
            for k, member in zip(work, members, strict=True):
                if k == "ce":
                    member.update(torch.nn.functional.cross_entropy(scores, labels))
                else:
                    member.update(scores, labels)
        return [float(member.compute()) for member in members]

    return run


def with_clu(batches, work):
    import flax.struct
    import optax
    from clu import metrics as clu

    def make(k):
        if k == "ce":
            loss = optax.softmax_cross_entropy_with_integer_labels
            return clu.Average.from_fun(lambda logits, labels, **_: loss(logits, labels))
        if k == 1:
            return clu.Accuracy
        return clu.Average.from_fun(
            lambda logits, labels, **_: jnp.any(
                jax.lax.top_k(logits, k)[1] == labels[..., None], -1
            )
        )

    collection = flax.struct.dataclass(clu.Collection.create(**{f"m{k}": make(k) for k in work}))

    @jax.jit
    def step(state, labels, logits):
        return state.merge(collection.single_from_model_output(logits=logits, labels=labels))

    def run():
        state = collection.empty()
        for labels, scores in batches:
            state = step(state, labels, scores)
        values = state.compute()
        return [float(values[f"m{k}"]) for k in work]

    return run


PEERS = {"torcheval": with_torcheval, "torchmetrics": with_torchmetrics, "CLU": with_clu}
