"""Measuring a result that was computed elsewhere, such as on a GPU."""

from precaudit import _torch
from precaudit.capture.measure.reference import cut, references
from precaudit.capture.measure.samples import sample
from precaudit.capture.measure.tally import tally
from precaudit.records.ops import Phase, Site
from precaudit.rules import rule_for
from precaudit.rules.call import Call


def measure_op(func, args, kwargs, observed):
    """Records, over every element, of what one op is said to have returned on `args`. It is not rerun."""
    call = Call.bind(func, args, kwargs)
    rule = rule_for(call.op)
    call = rule.resolve(call) if rule.resolve else call
    call = call.replace(**rule.drawn(call, observed)) if rule.drawn else call
    site = Site(call.op.name, "", "", 0, Phase.FORWARD, 0)
    with _torch.unobserved():
        results = call.results(observed, rule.outputs or call.op.returns, ())
        found = references([cut(call, rule)], rule, results)
        return tally([sample(site, i, n, f, results[n], None, call) for i, (n, f) in enumerate(found)])
