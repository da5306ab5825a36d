"""The one table of causes. Each is named only where the traces show it, and none can change a verdict."""

from collections.abc import Callable

from precaudit.diagnose.compare.causes import (
    cache,
    gradients,
    kernels,
    loss_weights,
    packing,
    parts,
    stretch,
    training,
)
from precaudit.diagnose.compare.causes.layouts import clipping, reductions, shards
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.outcome import Outcome

_CAUSES: tuple[Callable[[Divergence], Outcome | None], ...] = (
    # What makes every later comparison of ops moot.
    kernels.wrong_in_fp64_too,
    training.train_against_eval,
    training.stale_weights,
    # The forward pass over pieces of a sequence or of a batch.
    cache.faulty_cache,
    packing.not_separated,
    parts.shifted_positions,
    parts.batch_statistics,
    # How gradients and partial results are put together.
    clipping.clipped_by_parts,
    gradients.missing,
    gradients.discarded,
    reductions.wrong_reduction,
    gradients.replicas_differ,
    loss_weights.unequal_loss_weights,
    parts.clipped_parts,
    parts.clipped_shards,
    training.not_zeroed,
    gradients.scaled,
    training.buffers_updated_twice,
    training.watched_scale,
    # What the ops of the stretch show by themselves.
    stretch.other_arguments,
    shards.statistics,
    shards.misplaced,
    stretch.non_additive_backward,
)
"""The first whose evidence is there wins."""


def shown(fork: Divergence) -> Outcome:
    for find in _CAUSES:
        if outcome := find(fork):
            return outcome
    return stretch.without_a_cause(fork)
