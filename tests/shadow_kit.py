"""Tracing one function, and holding its shadow against the fp64 run."""

import torch

import precaudit


def shadowed(function, *inputs):
    with precaudit.trace(quiet=True) as run:
        real = function(*inputs)
        shadow = run.shadow(real)
    return run, real, shadow


def check(function, *inputs):
    """No bit changes, nothing is unaudited, and the shadow is the fp64 run."""
    run, real, shadow = shadowed(function, *(t.clone() for t in inputs))
    torch.testing.assert_close(real, function(*(t.clone() for t in inputs)), rtol=0, atol=0, equal_nan=True)
    wide = [t.double() if t.is_floating_point() else t.clone() for t in inputs]
    torch.testing.assert_close(shadow, function(*wide), rtol=1e-12, atol=1e-14, equal_nan=True)
    assert not run.unaudited
    return run


def reasons(run):
    return " ".join(gap.reason for gap in run.unaudited)
