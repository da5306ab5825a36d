"""Telling which positions of a model's call hold tokens, which only padding, and where documents start."""

from collections import Counter

import numpy as np

from precaudit.diagnose.compare.match.alignment import Match, Part, Places
from precaudit.numerics import digests
from precaudit.records.values import POSITION_IDS, Array, Observation

Masks = dict[Part, np.ndarray]
"""For each call, which of its positions hold a token."""


def tokens(part: Part) -> Observation | None:
    """The argument that holds the call's token ids, or else their embeddings."""
    found = [s for s in part.arguments if s.value.positions is not None and not _is_about_tokens(s)]
    return min(found, key=lambda seen: len(seen.value.shape), default=None)


def _is_about_tokens(seen: Observation) -> bool:
    name = _argument(seen)
    return "mask" in name or name.startswith(("pos", "cache_pos", "label", "target"))


def _argument(seen: Observation) -> str:
    return seen.name.rpartition(".")[2]


def by_mask(part: Part) -> np.ndarray | None:
    """What the call's padding mask says. With a cache, the mask also covers the earlier calls' tokens."""
    ids = tokens(part)
    for seen in part.arguments:
        mask = seen.value.positions
        if ids is None or mask is None or len(seen.value.shape) != 2 or not np.isin(mask, (0, 1)).all():
            continue
        rows, length = ids.value.shape[:2]
        kept = _kept(_argument(seen), mask == 1)
        if kept is not None and len(kept) == rows and kept.shape[1] >= length:
            return kept[:, -length:]
    return None


def _kept(name: str, marked: np.ndarray) -> np.ndarray | None:
    """Two conventions are fixed by their libraries. Under another name, the longest row shows which holds."""
    if name in ("attention_mask", "decoder_attention_mask"):
        return marked
    if name.endswith("key_padding_mask"):
        return ~marked
    if name not in ("mask", "attn_mask", "pad_mask", "padding_mask"):
        return None
    for kept in (marked, ~marked):
        one_stretch = (np.diff(kept, prepend=False, append=False).sum(1) == 2).all()
        if kept.all(1).any() and one_stretch:
            return kept
    return None


def by_masks(parts: list[Part]) -> Masks:
    return {part: kept for part in parts if (kept := by_mask(part)) is not None}


def by_value(ours: list[Part], theirs: list[Part]) -> Masks:
    """Without a mask: empty, unless the calls' tokens are the same but for one padding value."""
    ids = {part: ids_of(part) for part in (*ours, *theirs)}
    x, y = (np.concatenate([ids[part].ravel() for part in parts]) for parts in (ours, theirs))
    pads = list((Counter(x) - Counter(y)) + (Counter(y) - Counter(x)))
    if len(pads) != 1 or not np.array_equal(x[x != pads[0]], y[y != pads[0]]):
        return {}
    return {part: found != pads[0] for part, found in ids.items()}


def ids_of(part: Part) -> Array:
    """A digest for each token of a call that has tokens. In training it is that of its whole document."""
    if part.sampled is not None:
        return part.sampled
    seen = tokens(part)
    assert seen is not None
    return _digests(seen)


def _digests(seen: Observation) -> Array:
    assert seen.value.positions is not None
    # What an earlier module has computed, such as embeddings, is a result and so is not sealed.
    return seen.value.positions if seen.value.sealed else digests.of_tokens(seen.value.positions)


def document_starts(part: Part) -> np.ndarray:
    """The positions at which a packed row goes on with another document."""
    shape = ids_of(part).shape
    for seen in part.arguments:
        if _argument(seen) in POSITION_IDS and seen.value.positions is not None and seen.value.shape == shape:
            return digests.document_starts(_digests(seen))
    return np.zeros(shape, dtype=bool)


def is_packed(part: Part) -> bool:
    return tokens(part) is not None and bool(document_starts(part).any())


def unpadded(match: Match) -> tuple[Places, Places] | None:
    """For calls that line up whole: where their tokens are, if both runs mask the same padding."""
    sides = []
    for parts, order in ((match.a, match.order_a), (match.b, match.order_b)):
        masks = list(by_masks(parts).values())
        if len(masks) < len(parts) or len({mask.shape[1] for mask in masks}) > 1:
            return None
        kept = np.concatenate(masks)
        sides.append((kept, np.arange(len(kept)) if order is None else order))
    (ours, order_a), (theirs, order_b) = sides
    if len(order_a) != len(ours) or len(order_b) != len(theirs) or ours.all():
        return None
    if not np.array_equal(ours[order_a], theirs[order_b]):
        return None
    rows, columns = ours[order_a].nonzero()
    length = ours.shape[1]
    return Places(order_a[rows], columns, length), Places(order_b[rows], columns, length)
