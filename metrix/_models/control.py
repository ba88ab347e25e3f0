"""Runs loops and branches so that what their layers saw comes out with their results."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from metrix._models.graph import Body, Frame, Seen
from metrix.accumulators import merge


def scan(
    body: Body, num_carried: int, options: Mapping[str, Any], frame: Frame, inputs: list[Any]
) -> list[Any]:
    def iterate(state: tuple[list[Any], Seen], slices: list[Any]) -> tuple[Any, list[Any]]:
        outputs, seen = frame.call(body, state[0] + slices)
        return (outputs[:num_carried], merge(state[1], seen)), outputs[num_carried:]

    start = inputs[:num_carried], frame.nothing_seen([body])
    (carried, seen), stacks = lax.scan(iterate, start, inputs[num_carried:], **options)
    frame.seen |= seen
    return [*carried, *stacks]


def cond(branches: list[Body], frame: Frame, inputs: list[Any]) -> list[Any]:
    def take(branch: Body) -> tuple[list[Any], Seen]:
        outputs, seen = frame.call(branch, [])
        return outputs, frame.nothing_seen(branches) | seen

    outputs, seen = lax.switch(inputs[0], [functools.partial(take, each) for each in branches])
    frame.seen |= seen
    return list(outputs)


def while_loop(test: Body, body: Body, frame: Frame, inputs: list[Any]) -> list[Any]:
    # The test runs inside the loop's body, since it may hold layers too.
    def iterate(state: tuple[Array, list[Any], Seen]) -> tuple[Array, list[Any], Seen]:
        going, before, so_far = state
        after, seen = frame.call(body, before)
        if going.ndim:  # Under vmap, examples finish at different times.
            after = [_where(going, new, old) for new, old in zip(after, before, strict=True)]
        (going,), tested = frame.call(test, after)
        return going, after, merge(so_far, seen | tested)

    (going,), tested = frame.call(test, inputs)
    start = jnp.asarray(going), inputs, frame.nothing_seen([body]) | tested
    _, outputs, seen = lax.while_loop(lambda state: state[0].any(), iterate, start)
    frame.seen |= seen
    return outputs


def _where(going: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)
