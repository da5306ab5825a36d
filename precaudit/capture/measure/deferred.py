"""Measuring a GPU's op on the host, at the next flush.

A small reference and its bound take dozens of kernels, each of which costs more to launch than to run. So
only the sampled operands and results are copied, and the CPU's code does the rest.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit.capture.devices.staging import Staging
from precaudit.capture.measure import reference, sensitivity
from precaudit.capture.measure.reference import Cut, Found
from precaudit.capture.measure.samples import Extremes, Sample
from precaudit.capture.scan import whole
from precaudit.records.ops import Site
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule, Unsupported
from precaudit.rules.sampling import Piece, Selector

MOST = 1 << 17
"""Elements of one call to send. The host would take longer over more than the GPU's launches do."""
_WIDEST = (torch.float64, torch.complex128)
_CPU = torch.device("cpu")


def is_portable(call: Call, rule: Rule, results: Results) -> bool:
    """Whether the op's reference exists on the CPU, and means the same there."""
    if call.op.namespace != "aten" or call.op.outs or not (rule.scale or rule.elementwise):
        return False
    if rule.patches and rule.patches(call):  # of two writes to one place, each device may keep another
        return False
    # Two devices differ in fp64's last bits, which would look like the error of an op that runs in fp64.
    return not any(t.dtype in _WIDEST for t in (*results.values(), *call.tensors()) if not t.is_cpu)


def is_small(parts: list[Cut], rule: Rule, results: Results) -> bool:
    count = sum(t.numel() for part in parts for t in part.call.tensors())
    for name, real in results.items():
        if reference.is_recorded(name, real, rule) and (place := _place(parts, name)):
            count += place[1](real).numel()
    return count <= MOST


def _place(parts: list[Cut], name: str) -> tuple[int, Selector] | None:
    """Which of the parts computes some of a result, and which elements."""
    for i in reversed(range(len(parts))):
        if (selector := reference.selector_of(parts[i].piece, name)) is not None:
            return i, selector
    return None


class Result(NamedTuple):
    site: Site
    node: int
    name: str
    like: Tensor
    """The result's shape and dtype, without values."""
    part: int
    selector: Selector
    real: Tensor
    shadow: Tensor | None
    extremes: Extremes | None
    terms: int


class Deferred:
    """One call's copies. It keeps none of the run's tensors alive."""

    def __init__(self, parts: list[Cut], rule: Rule, thin: bool, staging: Staging) -> None:
        self.rule, self.thin, self.staging = rule, thin, staging
        self.parts = [Cut(replace(piece, changes={}), _on_host(call, staging)) for piece, call in parts]
        self.results: list[Result] = []
        self.places: dict[str, tuple[int, Selector]] = {}
        self.was: Tensor | None = None
        self.updates = False
        self.optional = False
        """The reference need not give every result."""
        self.blanks: dict[str, Tensor] = {}
        """An empty tensor for each result, in order. The first one's dtype tells what the op returns."""
        self.measured: dict[str, Sample] = {}

    def expect(self, call: Call, results: Results, recorded: list[str], updates: bool) -> None:
        self.places = {name: place for name in recorded if (place := _place(self.parts, name))}
        self.updates, self.optional = updates, call.get("output_mask") is not None or bool(self.rule.outputs)
        self.blanks = {name: torch.empty(0, dtype=real.dtype, device=_CPU) for name, real in results.items()}

    def real_and_shadow(self, name: str) -> tuple[Tensor, Tensor] | None:
        return self.measured[name].real_and_shadow() if name in self.measured else None

    def add(
        self,
        site: Site,
        node: int,
        name: str,
        call: Call,
        real: Tensor,
        shadow: Tensor | None,
        extremes: Extremes | None,
    ) -> None:
        part, selector = self.places[name]
        taken = self.staging.take(selector(real))
        true = None if shadow is None else taken if shadow is real else self.staging.take(selector(shadow))
        like = torch.empty(real.shape, dtype=real.dtype, device="meta")
        terms = sensitivity.terms(call.tensors(), real)
        self.results.append(Result(site, node, name, like, part, selector, taken, true, extremes, terms))

    def samples(self) -> list[Sample]:
        for i, (piece, call) in enumerate(self.parts):
            own = {result.name: result for result in self.results if result.part == i}
            if not own:
                continue
            # The results are cut already, so the piece now stands for all of them.
            cut = Cut(Piece(trim=piece.trim), reference.widened(call))
            reals = self.blanks | {name: result.real for name, result in own.items()}
            found = dict(reference.references([cut], self.rule, reals))
            if self.updates:
                reference.add_earlier(found, cut, self.was)
            for name, result in own.items():
                if name in found:
                    self.measured[name] = self._sample(result, found[name], call, cut, reals)
                elif not self.optional:
                    raise Unsupported(f"its reference gives no result for {name}")
        return list(self.measured.values())

    def _sample(self, result: Result, found: Found, call: Call, cut: Cut, reals: Results) -> Sample:
        rows, fmt, terms = found.rows, reference.working_format(call, result.like), 0
        if found.scale is None and reference.is_unusual(whole.measure(rows["real"], rows["exact"]), fmt):
            allowed = sensitivity.allowed([cut], self.rule, reals, result.name, result.terms, fmt)
            if allowed:
                rows, terms = rows | allowed, result.terms
        if result.shadow is not None:
            rows["shadow"] = result.shadow
        found = Found(result.selector, rows, found.scale)
        site, node, name, like = result[:4]
        sample = reference.sample(site, node, name, found, like, None, call, self.thin, finite=True)
        sample.extremes, sample.terms = result.extremes, terms
        return sample


def _on_host(call: Call, staging: Staging) -> Call:
    args = dict(call.args)
    for name, value in args.items():
        if isinstance(value, Tensor):
            args[name] = staging.take(value)
        elif isinstance(value, torch.device):
            args[name] = _CPU
        elif name in call.op.tensors and isinstance(value, (list, tuple)):
            args[name] = [None if t is None else staging.take(t) for t in value]
    return Call(call.op, args, copied=True)
