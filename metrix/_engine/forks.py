"""Refuses to run JAX in a process that was forked after JAX had started.

A fork has none of JAX's threads, so a program there would wait for them for ever.
"""

import os

import jax

_has_lost_threads = False


def has_lost_threads() -> bool:
    return _has_lost_threads


def check() -> None:
    if _has_lost_threads:
        raise RuntimeError(
            "this process was forked after JAX had started, and JAX would hang here; use the "
            'metric in the main process, or start workers by "spawn", as with DataLoader('
            'multiprocessing_context="spawn") or Lightning\'s strategy="ddp_spawn"'
        )


def has_jax_started() -> bool:
    """JAX has no public way to ask, but once it has started it refuses a new count of devices."""
    count = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", count + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def _note_fork() -> None:
    global _has_lost_threads
    _has_lost_threads = has_jax_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
