"""Prints the peak resident memory that a workload and two of its steps add to the imports'."""

import resource
import sys

import torch._dynamo  # noqa: F401  (optimizers and the trace both import it)
import transformers

import precaudit
from benchmarks.workloads import WORKLOADS


def main(name, how):
    assert transformers.GPT2LMHeadModel and transformers.ResNetForImageClassification and precaudit.trace
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    workload = WORKLOADS[name]()
    for _ in range(2):
        workload.step() if how == "plain" else workload.traced(own_only=how == "own_only")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
