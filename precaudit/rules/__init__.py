"""One file for each family of ops: its fp64 reference, its samples and its error scale."""

from functools import cache

from precaudit.rules import (  # noqa: F401  (importing a family registers its rules)
    attention,
    batch_norm,
    convolution,
    ctc,
    elementwise,
    exact_constants,
    linalg,
    matmul,
    movement,
    normalization,
    optimizers,
    quantization,
    random,
    reductions,
    rnn,
    scaled_matmul,
    scatter,
    softmax,
    sparse,
    sync_batch_norm,
)
from precaudit.rules.call import Signature
from precaudit.rules.foreign import REPLAY_FOREIGN
from precaudit.rules.registry import Rule, on_register, registered

REPLAY = Rule()


@cache
def rule_for(op: Signature) -> Rule:
    rule = registered(op) or random.rule(op)
    if op.namespace not in ("aten", "prims"):
        return rule or quantization.rule(op) or REPLAY_FOREIGN
    return rule or optimizers.foreach_rule(op) or elementwise.rule(op) or REPLAY


on_register(rule_for.cache_clear)
