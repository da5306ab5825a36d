"""Phrases that the findings share."""

import math
import os

from precaudit.diagnose.findings.flow import Flow
from precaudit.numerics.formats import get_format
from precaudit.records.findings import Finding, Severity
from precaudit.records.ops import OpRecord, Site
from precaudit.records.values import Kind

_RESULTS = {
    Kind.OUTPUT: "the model's {}",
    Kind.WATCHED: "the watched value '{}'",
    Kind.GRADIENT: "the gradient of {}",
    Kind.PARAMETER: "the parameter {}",
    Kind.BUFFER: "the buffer {}",
}

HARMS = {
    "lost_update": "updates are lost",
    "underflow": "values that matter become zero",
    "overflow": "a value overflows",
    "nan": "a value becomes NaN",
    "cancellation": "digits cancel",
    "precision_collapse": "distinct values merge",
    "inaccurate_op": "a kernel is inaccurate",
    "overflow_ahead": "a value is heading for overflow",
    "error_growing": "the error is growing",
    "not_reproduced": "a step was not finite, and its replay does not show why",
    "miscompiled": "compiled code is wrong",
    "replicas_differ": "the ranks hold different values",
}
"""Each kind of error or warning, in plain words."""


def at(op: OpRecord, kind: str, severity: Severity, problem: str, remedy: str, **figures: float) -> Finding:
    return Finding(kind, severity, op.site, problem, remedy, figures=figures, node=op.node)


def amount(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(share: float) -> str:
    """Never rounded to all or to nothing."""
    if 0.995 <= share < 1:
        return "over 99%"
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def off_by(rel: float) -> str:
    if not math.isfinite(rel):
        return "not finite"
    if rel >= 2:
        return f"off by {amount(rel)} times its true size"
    return f"off by {percent(rel)}" if rel >= 0.01 else f"off by {rel:.1e} of its size"


def format_name(op: OpRecord) -> str:
    return get_format(op.dtype).name


def where(site: Site) -> str:
    if site.module:
        return f"{site.op} in {site.module}"
    return f"{site.op} at {os.path.basename(site.file)}:{site.line}" if site.file else site.op


def subject(op: OpRecord) -> str:
    return "the result" if op.output in ("out", "self") else f"the result {op.output}"


def result_name(flow: Flow, key: int) -> str:
    if seen := flow.results.get(key):
        return _RESULTS[seen.kind].format(seen.name)
    return f"the result of {where(flow.nodes[key].site)}"


def consequence(flow: Flow, key: int, caused: float) -> str:
    """A sentence, with a space before it, on the result that an error of `caused` here reaches.

    Empty if that result's error is so much larger that it may have another cause.
    """
    effect = flow.effect(key)
    rel = flow.error(effect.end) or effect.carried
    if flow.trace.own_only or (effect.end == key and key not in flow.results) or min(rel, 1) > 4 * caused:
        return ""
    opening = "So" if effect.end == key else "Further on,"
    return f" {opening} {result_name(flow, effect.end)} is {off_by(rel)}."


def keep_in_fp32(site: Site) -> str:
    return f"run {site.module or 'this line'} in fp32 (autocast off, inputs cast with .float())"
