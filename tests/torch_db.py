"""Runs PyTorch's own `op_db` and `module_db` samples under the trace, forward and backward.

It is a program, not a test module, because importing those tables changes torch's global flags.
It exits with 1 if the trace crashed, changed a bit, broke a bound, called a kernel faulty or
 was wrong without saying so.

An entry counts as audited if none of its samples left anything in `unaudited`. Its shadow must be within
1e-10 of the fp64 run, except for random ops, `empty`, casts, kernels that hold an fp32 constant, and samples
in which the shadow had to follow a decision; `--verbose` names them. The variant `sampled` shrinks the sample
until these small ops are sampled too, and holds each record against the exhaustive one.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import ExitStack
from enum import IntEnum
from functools import partial
from unittest import mock

import torch
from op_cases import KEPT_IN_16_BITS
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

import precaudit
import precaudit.capture.session
from precaudit.diagnose.faults import faults
from precaudit.records.graph import Role
from precaudit.rules import sampling

VARIANTS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
VARIANTS |= {"inference": torch.float32, "sampled": torch.float32}
"""Under `inference_mode` composite ops arrive whole. "sampled" makes even these small ops use a sample."""
REQUIRED_SHARE = 0.95
SIZES = dict(vars(sampling))

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNINITIALISED |= {"resize_", "resize_as_"}
CASTS = {"bfloat16", "half", "float", "cfloat", "chalf", "to"}
"""The shadow of a cast is its input, and the fp64 run of one rounds."""
ANOTHER_FUNCTION_IN_FP64 = {
    **dict.fromkeys(
        [
            f"signal.windows.{name}"
            for name in ("blackman", "general_cosine", "general_hamming", "hamming", "nuttall")
        ],
        "its coefficients go through torch.tensor, which rounds them before the trace sees them",
    ),
    "nn.functional.hardsigmoid": "its fp64 backward kernel holds 1/6 in fp32, and the shadow does not",
}
"""Ops whose fp64 run is not the same function of the same inputs, so it cannot judge the shadow."""


class Outcome(IntEnum):
    """Of one sample; an op has the worst of its samples'."""

    SKIPPED = 0
    EQUAL = 1
    AUDITED = 2
    DOUBTED = 3
    UNAUDITED = 4
    CALLED_FAULTY = 5
    BEYOND_BOUND = 6
    WRONG_SAMPLE = 7
    WRONG_SHADOW = 8
    CHANGED_BITS = 9
    CRASHED = 10


def is_dense(value):
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def widen(dtype):
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


def copied(values, wide):
    """Fresh tensors with the same strides and offsets."""

    def one(value):
        if isinstance(value, torch.dtype) and wide:
            return widen(value)
        if not isinstance(value, Tensor):
            return value
        dtype = widen(value.dtype) if wide else value.dtype
        if not is_dense(value) or value.is_conj():
            return value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)
        whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(dtype, copy=True)
        view = whole.as_strided(value.shape, value.stride(), value.storage_offset())
        return view.detach().requires_grad_(value.requires_grad)

    return tree_map(one, values)


def forward_and_backward(function, args, kwargs, parameters=()):
    torch.manual_seed(0)
    outputs = [t for t in tree_leaves(function(*args, **kwargs)) if isinstance(t, Tensor)]
    inputs = [t for t in (*tree_leaves((args, kwargs)), *parameters) if is_dense(t) and t.requires_grad]
    roots = [t for t in outputs if is_dense(t) and t.requires_grad]
    if not roots or not inputs:
        return outputs
    # Eighths are exact in every format.
    seeds = [((torch.arange(t.numel()) * 7 % 13 - 5) / 8).view(t.shape).to(t.dtype) for t in roots]
    try:
        grads = torch.autograd.grad(roots, inputs, seeds, allow_unused=True)
    except RuntimeError:  # no backward for this dtype
        return outputs
    return outputs + [grad for grad in grads if grad is not None]


def prepare_op(op, sample, wide):
    args, kwargs = copied(((sample.input, *sample.args), sample.kwargs), wide)
    return None, partial(forward_and_backward, op.op, args, kwargs)


def prepare_module(module, sample, wide):
    module = copy.deepcopy(module).double() if wide else copy.deepcopy(module)
    args, kwargs = copied((sample.args, sample.kwargs), wide)
    return module, lambda: [
        *forward_and_backward(module, args, kwargs, list(module.parameters())),
        *module.buffers(),
    ]


def bits(tensors):
    dense = [t.detach() if is_dense(t) else t.detach().to_dense() for t in tensors]
    flat = [
        t.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format) for t in dense
    ]
    # A NaN's payload depends on which lane of a vector computed it.
    flat = [t.masked_fill(t.isnan(), torch.nan) if t.is_floating_point() else t for t in flat]
    return [
        (t.dtype, t.shape, f.view(torch.uint8).numpy().tobytes()) for t, f in zip(tensors, flat, strict=True)
    ]


def attempt(prepare, wide):
    try:
        return prepare(wide)[1]()
    except Exception:
        return None


def agrees(shadow, true):
    if shadow.shape != true.shape:
        return False
    if not (true.is_floating_point() or true.is_complex()):
        return torch.equal(shadow, true)
    true = true.detach().to(shadow.dtype)
    size = true[true.isfinite()].abs().max().item() if true.isfinite().any() else 0
    return torch.allclose(shadow, true, rtol=1e-10, atol=1e-11 * max(size, 1), equal_nan=True)


def check(name, prepare):
    """The outcome of one sample, and its reason. LAPACK's last bits vary between calls, so it retries."""
    for _ in range(8 if name.startswith("linalg.") else 1):
        found = check_once(name, prepare)
        if found[0] is not Outcome.CHANGED_BITS:
            break
    return found


def check_once(name, prepare):
    plain, generator = attempt(prepare, False), torch.get_rng_state()
    if plain is None:
        return Outcome.SKIPPED, ""
    model, work = prepare(False)
    try:
        with precaudit.trace(model, quiet=True) as run:
            traced = work()
            gaps = run.unaudited
            shadows = [run.shadow(t) if is_dense(t) else None for t in traced]
    except Exception as error:
        return Outcome.CRASHED, repr(error)
    if name in UNINITIALISED:
        return Outcome.AUDITED, "it has no values"
    traced = traced[: len(plain)]  # under a mode, the backward of `eig` skips a check that would have raised
    same = torch.equal(generator, torch.get_rng_state()) and bits(plain) == bits(traced)
    documented = any("another way" in gap.reason for gap in gaps)
    if not same and not documented:
        return Outcome.CHANGED_BITS, ""
    for op in run.ops:
        known = (op.site.op, op.output) in KEPT_IN_16_BITS and op.dtype in ("bfloat16", "float16")
        if op.bound and not op.bound.worst_case <= 1 and not op.nonfinite and not known:
            return Outcome.BEYOND_BOUND, f"{op.site.op} {op.output} {op.shape}: {op.bound}"
    blamed = unsound(run)
    if blamed and (blamed[0] is Outcome.CALLED_FAULTY or not gaps):
        return blamed
    if op := misread(run, prepare):
        return Outcome.WRONG_SAMPLE, op
    if gaps:
        return Outcome.UNAUDITED, f"{gaps[0].site.op}: {gaps[0].reason}"
    nodes = run.record.nodes.values()
    if any(node.role is Role.DRAW for node in nodes):
        return Outcome.AUDITED, "it is random"
    if any(node.forced or (node.role is Role.ESCAPE and node.flips) for node in nodes):
        return Outcome.AUDITED, "the shadow had to follow a decision, and the trace says so"
    true = attempt(prepare, True)
    if true is None or name in CASTS or name in ANOTHER_FUNCTION_IN_FP64:
        return Outcome.AUDITED, ANOTHER_FUNCTION_IN_FP64.get(name, "it has no fp64 run")
    for i, (shadow, want) in enumerate(zip(shadows, true, strict=False)):
        if shadow is not None and not agrees(shadow, want):
            off = (
                (shadow.cdouble() - want.detach().cdouble()).abs().max()
                if shadow.shape == want.shape
                else "shape"
            )
            return Outcome.WRONG_SHADOW, f"result {i} of {len(true)} is off by {off}"
    return Outcome.EQUAL, ""


def unsound(run):
    """A kernel of torch that a comparison would call wrong, or would have doubts about."""
    for fault in sorted(faults(run.record).values(), key=lambda fault: not fault.certain):
        outcome = Outcome.CALLED_FAULTY if fault.certain else Outcome.DOUBTED
        return outcome, f"{fault.site.op} is off by {fault.error:.1e}"
    return None


def tiny_samples():
    stack = ExitStack()
    for module in [module for name, module in sys.modules.items() if name.startswith("precaudit.")]:
        for name, size in {"SAMPLE": 4, "SMALL": 4, "WORK": 16}.items():
            if vars(module).get(name) == SIZES[name]:
                stack.enter_context(mock.patch.object(module, name, size))
    return stack


def misread(run, prepare):
    """A sampled record with a larger error than the whole has, which means it matched wrong elements."""
    if any(op.own.sampled for op in run.ops):
        model, work = prepare(False)
        with precaudit.trace(model, quiet=True, exhaustive=True) as whole:
            work()
        for part, op in zip(run.ops, whole.ops, strict=False):
            if part.own.max_abs > 4 * op.own.max_abs + 1e-12 * op.norm:
                return f"{op.site.op} {op.output} {op.shape}"
    return None


def thinned(samples, count):
    samples = list(samples)
    return samples[:: -(-len(samples) // count)] if count and samples else samples


def op_samples(op, dtype, count):
    if dtype in op.supported_dtypes("cpu"):
        trained = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        trained = trained and torch.is_grad_enabled()
        for sample in thinned(op.sample_inputs("cpu", dtype, requires_grad=trained), count):
            yield partial(prepare_op, op, sample)


def module_samples(info, dtype, count):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        options = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
        for sample in thinned(info.module_inputs_func(info, **options), count):
            if sample.forward_input is not None:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                yield partial(prepare_module, module.to(dtype).train(training), sample.forward_input)


def survey(title, entries, samples_of, dtype, options):
    """Print how each entry of a table fared, and return whether all is well."""
    names, counted = defaultdict(list), Counter()
    for name, entry in entries:
        torch.manual_seed(0)
        found = [check(name, prepare) for prepare in samples_of(entry, dtype, options.samples)]
        counted.update(outcome for outcome, _ in found)
        outcome, reason = max(found, default=(Outcome.SKIPPED, ""))
        names[outcome].append(f"{name}: {reason}")
    names.pop(Outcome.SKIPPED, None)
    total, samples = sum(map(len, names.values())), counted.total() - counted[Outcome.SKIPPED]
    audited = sum(len(names[outcome]) for outcome in (Outcome.EQUAL, Outcome.AUDITED, Outcome.DOUBTED))
    print(f"{title}: {audited} of {total} audited ({audited / max(total, 1):.1%}), from {samples} samples")
    for outcome, entries in sorted(names.items()):
        print(f"  {outcome.name.lower().replace('_', ' ')}: {len(entries)}")
        if outcome > Outcome.AUDITED or (outcome is Outcome.AUDITED and options.verbose):
            print("".join(f"    {entry}\n" for entry in entries), end="", flush=True)
    return total > 0 and max(names) <= Outcome.UNAUDITED and audited >= options.share * total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="only these ops and modules")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--every", type=int, default=1, help="take every n-th op and module")
    parser.add_argument("--samples", type=int, default=0, help="at most this many samples of each")
    parser.add_argument("--share", type=float, default=REQUIRED_SHARE, help="the share that must be audited")
    parser.add_argument("--verbose", action="store_true", help="say why an op has no fp64 run to equal")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tables = {
        "op_db": ([(op.full_name, op) for op in op_db], op_samples),
        "module_db": ([(info.name, info) for info in module_db], module_samples),
    }
    print(f"torch {torch.__version__}")
    passed = []
    for table, (entries, samples_of) in tables.items():
        chosen = [entry for entry in entries if not options.names or entry[0] in options.names]
        for i, variant in enumerate(options.variants if chosen else ()):
            some = chosen[i % options.every :: options.every]
            with tiny_samples() if variant == "sampled" else torch.inference_mode(variant == "inference"):
                passed.append(survey(f"{table}, {variant}", some, samples_of, VARIANTS[variant], options))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
