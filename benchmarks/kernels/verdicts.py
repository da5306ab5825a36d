"""Each case against plain PyTorch in fp32: as it is, and with each bug in each of its kernels."""

from collections import Counter, defaultdict

import torch

import precaudit
from benchmarks.kernels import bugs, without_a_gpu
from precaudit.testing import assert_accurate

ROUNDING = ("identical", "reduction_order", "reduced_precision")
FELT = 1e-6
"""A planted bug counts if it moves a result of the untraced fp32 run by this much, about 8 ULPs."""


def traced(case, function, dtype):
    with precaudit.trace(quiet=True) as run:
        for name, value in case.run(function, dtype).items():
            precaudit.watch(name, value)
    return run


def complaint(run):
    try:
        assert_accurate(run)
    except AssertionError as error:
        return str(error)
    return ""


def sound(diff, run):
    if diff.verdict == "undetermined":
        return "undetermined"
    return "wrong" if diff.verdict not in ROUNDING else "fails the gate" if complaint(run) else "right"


def planted(bug, op, diff, run):
    if bug.kind == "fp16" and not ("fp16" in complaint(run) and op in complaint(run)):
        return "wrong"
    if diff.verdict == "undetermined":
        return "undetermined"
    if bug.kind == "fp16":
        return "right" if diff.verdict in ROUNDING else "wrong"
    if diff.verdict != "different_math" or (diff.cause == "wrong_kernel") != (bug.kind == "narrow"):
        return "wrong"
    if diff.origin and diff.origin.op == f"triton.{op}":
        return "right"
    return "right, kernel listed" if op in str(diff) else "right, kernel not named"


def report(cases, with_bugs):
    launched = {}

    def note(run, kernel, args, kwargs):
        launched[kernel] = None
        return run(kernel, *args, **kwargs)

    without_a_gpu.launching(note)
    without_a_gpu.libdevice_in_numpy()
    without_a_gpu.numbers_as_tensors()
    scores, twins = defaultdict(Counter), {}

    def score(row, outcome, detail, diff):
        scores[row][outcome] += 1
        if outcome != "right":
            print(f"  {outcome}: {detail}, {row}: {diff.verdict}, {diff.cause}, {diff.origin}", flush=True)

    for case in cases:
        print(case.name, flush=True)
        launched.clear()
        plain = traced(case, case.plain, torch.float32)
        for dtype in torch.float32, torch.float16:
            run = traced(case, case.fused, dtype)
            diff = precaudit.compare(plain, run)
            score(f"sound, {dtype}", sound(diff, run), case.name, diff)
            for kernel in launched:
                reasons = [gap.reason for gap in run.unaudited if gap.site.op == f"triton.{kernel.__name__}"]
                twins[kernel] = twins.get(kernel) or next(iter(reasons), None)
        healthy = case.run(case.fused, torch.float32)
        for kernel in list(launched) if with_bugs else ():
            for name, bug in bugs.BUGS.items():
                if not bugs.applies(bug, kernel):
                    continue
                with bugs.planted(bug, kernel):
                    if not is_felt(case.run(case.fused, torch.float32), healthy):
                        scores[name]["without effect"] += 1
                        continue
                    # A wrong formula has to show beneath fp16's noise.
                    run = traced(case, case.fused, torch.float16 if bug.kind == "formula" else torch.float32)
                diff = precaudit.compare(plain, run)
                score(name, planted(bug, kernel.__name__, diff, run), kernel.__name__, diff)

    refused = {kernel: reason for kernel, reason in twins.items() if reason}
    libraries = Counter(kernel.fn.__module__.partition(".")[0] for kernel in twins)
    print(f"\n{len(twins) - len(refused)} of {len(twins)} kernels have a twin: {dict(libraries)}")
    for kernel, reason in refused.items():
        print(f"  {kernel.__name__}: {reason}")
    for row, counts in scores.items():
        print(f"{row}: {dict(counts)}")
    return any(counts["wrong"] for counts in scores.values())


def is_felt(results, healthy):
    return any((results[name] - true).norm() > FELT * true.norm() for name, true in healthy.items())
