"""The one table of causes. Each is named only where the traces show it, and none can change a verdict."""

from collections.abc import Callable
from enum import Flag, auto
from typing import Any

from precaudit.diagnose.compare.causes import cache, kernels, loss_weights, missing, parts, stretch, training
from precaudit.diagnose.compare.causes.layouts import clipping, gradients, reductions, shards
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.outcome import Outcome


class Model(Flag):
    """How the runs hold the model, which decides what evidence there is."""

    WHOLE = auto()
    SPLIT = auto()
    ANY = WHOLE | SPLIT


_CAUSES: tuple[tuple[Model, Callable[[Any], Outcome | None]], ...] = (
    # What makes every later comparison of ops moot.
    (Model.ANY, kernels.wrong_in_fp64_too),
    (Model.ANY, training.train_against_eval),
    (Model.WHOLE, training.stale_weights),
    # The forward pass over pieces of a sequence or of a batch.
    (Model.WHOLE, cache.faulty_cache),
    (Model.WHOLE, parts.shifted_positions),
    (Model.WHOLE, parts.batch_statistics),
    # How gradients and partial results are put together.
    (Model.WHOLE, training.replicas_differ),
    (Model.SPLIT, clipping.clipped_by_parts),
    (Model.SPLIT, gradients.cut_off),
    (Model.SPLIT, gradients.scaled),
    (Model.SPLIT, gradients.discarded),
    (Model.SPLIT, reductions.wrong_reduction),
    (Model.ANY, loss_weights.unequal_loss_weights),
    (Model.WHOLE, missing.missing_gradients),
    (Model.WHOLE, parts.clipped_parts),
    (Model.WHOLE, parts.clipped_shards),
    (Model.WHOLE, parts.discarded_parts),
    (Model.WHOLE, training.not_zeroed),
    (Model.WHOLE, training.gradient_scale),
    (Model.WHOLE, training.buffers_updated_twice),
    (Model.WHOLE, training.watched_scale),
    # What the ops of the stretch show by themselves.
    (Model.ANY, stretch.other_arguments),
    (Model.SPLIT, shards.statistics),
    (Model.SPLIT, gradients.replicas_differ),
    (Model.SPLIT, shards.misplaced),
    (Model.WHOLE, stretch.non_additive_backward),
)
"""The first row whose evidence is there wins."""


def shown(fork: Divergence) -> Outcome:
    model = Model.SPLIT if fork.divided else Model.WHOLE
    for applies_to, find in _CAUSES:
        if model in applies_to and (outcome := find(fork)):
            return outcome
    return stretch.without_a_cause(fork)
