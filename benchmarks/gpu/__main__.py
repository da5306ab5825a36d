"""Run every pair and every stack, each model or case in a process of its own. It fails on a wrong answer."""

import json
import subprocess
import sys
from collections import Counter

import torch

from benchmarks.gpu.models import BUILDERS
from benchmarks.gpu.stacks import CASES

ACCEPTABLE = ("right", "undetermined", "not installed")


def graded(module: str, name: str) -> list[dict[str, str]]:
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.gpu.{module}", name], capture_output=True, text=True
    )
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]
    if done.returncode or not rows:
        rows.append({"grade": "crashed", "report": done.stderr[-2000:]})
    return rows


def main() -> int:
    if not torch.cuda.is_available():
        print("The everyday pairs need a real GPU, and were not run.")
        return 0
    grades: Counter[str] = Counter()
    for module, names in (("pairs", BUILDERS), ("stacks", CASES)):
        for name in names:
            for row in graded(module, name):
                grades[row["grade"]] += 1
                if row["grade"] != "right":
                    print(
                        f"{name} {row.get('pair', '')}: {row['grade']}\n{row.get('report', '')}\n", flush=True
                    )
    print(", ".join(f"{count} {grade}" for grade, count in grades.most_common()))
    return int(any(grade not in ACCEPTABLE for grade in grades))


if __name__ == "__main__":
    sys.exit(main())
