import numpy as np

import metrix


def value(metric, labels, preds, *, parts=1, **extras):
    """The metric's value after these rows, fed in some batches."""
    for rows in np.array_split(np.arange(len(preds)), parts):
        batch = [None if x is None else np.asarray(x)[rows] for x in (labels, preds)]
        metric.update(*batch, **{name: np.asarray(x)[rows] for name, x in extras.items()})
    return metric.get()[1]


def named(members, labels, preds, **options):
    """Like `value`, for a dict of metrics that one program updates."""
    for name, member in members.items():
        member.name = name
    return dict(
        zip(
            members,
            value(metrix.create([*members.values()]), labels, preds, **options),
            strict=True,
        )
    )


def assert_close(found, wanted, tolerance=1e-6):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_allclose(
                found[name], wanted[name], tolerance, tolerance / 10, err_msg=name
            )
    else:
        np.testing.assert_allclose(found, wanted, tolerance, tolerance / 10)
