"""How often a planted kernel fault has a reproducer, and whether that is right.

python -m benchmarks.reproducers [PAIRS]
"""

import contextlib
import io
import random
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

import precaudit
from benchmarks.verdicts.case import Base
from benchmarks.verdicts.kernel_pairs import custom_kernel
from benchmarks.verdicts.program import MODES


def is_faulty(script):
    with contextlib.redirect_stdout(io.StringIO()):
        return runpy.run_path(str(script))["main"]()


def outcome(seed, script):
    rng = random.Random(seed)
    case = custom_kernel(Base(seed, rng.choice(MODES), rng.choice((1, 2))), rng, buggy=True)
    diff = precaudit.compare(*(case.program(run).traced() for run in "ab"))
    if diff.cause != "wrong_kernel":
        return "not called a wrong kernel"
    if not diff.has_reproducer:
        return f"no reproducer: {diff.reproducer.missing[:40]}"
    diff.write_reproducer(script)
    with case.program(case.faulty_run).library():
        if not is_faulty(script):
            return "WRONG: passes with the fault"
    return "WRONG: fails once mended" if is_faulty(script) else "fails with the fault, and passes without"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seeds = range(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
        outcomes = Counter(outcome(seed, Path(folder, "repro.py")) for seed in seeds)
    for said, count in outcomes.most_common():
        print(f"{count:5} {said}")
