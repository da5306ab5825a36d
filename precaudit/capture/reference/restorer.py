"""Deciding what each tensor that a run starts from was made from, and starting its shadow from that."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.reference import casts, codebooks, libraries, quantised, simulated
from precaudit.capture.reference.merged import find_merge
from precaudit.capture.reference.originals import Originals
from precaudit.capture.shadow import levels, memory
from precaudit.capture.shadow.losses import Losses, integer_format, losses_of
from precaudit.capture.shadow.packed import Packed
from precaudit.capture.shadow.provenance import Provenance
from precaudit.errors import UsageError
from precaudit.numerics.formats import FP32, dtype_name, format_of
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.records.rounded import Rounded, Standing
from precaudit.records.values import Kind


class Leaf(NamedTuple):
    """A parameter or buffer, or one of the plain tensors inside a quantised one."""

    name: str
    tensor: Tensor
    site: Site
    trained: bool
    outer: Tensor
    inside: bool = False


class Restorer:
    def __init__(self, provenance: Provenance, originals: Originals | None, kept: Originals | None) -> None:
        """`kept` receives this run's own starting tensors."""
        self.provenance, self.kept = provenance, kept
        self.originals = originals or Originals()
        self._refusals: list[str] = []
        """Why the originals are not those of the model."""
        self._named, self._casts = self.originals.by_name(), casts.Casts(self.originals.floats())
        self._cast_to: dict[torch.dtype, None] = {}
        """The dtypes through which some tensor has been seen to go."""
        self._own: set[str] = set()
        self._any = bool(self.originals.named or self.originals.unnamed)

    def start(
        self, state: Sequence[tuple[str, Tensor, bool, Site]], attributes: Callable[[str], Iterable[Tensor]]
    ) -> set[int]:
        """Restore a model's tensors. Returns the `id` of those for which something else stands.

        `attributes` gives a module's other tensors, among which its scales may be.
        """
        leaves = [
            Leaf(label, part, site, trained, tensor, inside=label != name)
            for name, tensor, trained, site in state
            for label, part in _torch.plain_parts(tensor, name)
            if part.numel() and self.provenance.touch(part).node is None
        ]
        self._own |= {leaf.name for leaf in leaves}
        modules = defaultdict(list)
        for leaf in leaves:
            modules[leaf.site.module].append(leaf.tensor)
            if self.kept is not None:
                self.kept.keep(leaf.name, leaf.tensor)
        replaced: set[int] = set()
        parts = defaultdict(list)
        for leaf in leaves:
            parts[id(leaf.outer)].append(leaf)
        for name, tensor, _, _ in state:
            if id(tensor) in parts and (found := libraries.unpacked(tensor)):
                leaves = [leaf for leaf in leaves if leaf.outer is not tensor]
                replaced |= self._packed(name, parts[id(tensor)], found)
        for leaf in filter(lambda leaf: quantised.holds_levels(leaf.tensor), leaves):
            others = [tensor for tensor in modules[leaf.site.module] if tensor is not leaf.tensor]
            if _is_largest_of_its_kind(leaf.tensor, others):
                known = set(map(id, modules[leaf.site.module]))
                others += [tensor for tensor in attributes(leaf.site.module) if id(tensor) not in known]
                replaced |= self._quantised(leaf, others)
        for leaf in sorted(leaves, key=lambda leaf: leaf.tensor.dim() < 2):  # matrices show the format best
            if leaf.inside and id(leaf.outer) in replaced:
                self._node(leaf)
            elif leaf.inside:
                self._stand_in(leaf, leaf.name, leaf.tensor, leaf.tensor)
            elif self._any and leaf.tensor.is_floating_point() and id(leaf.tensor) not in replaced:
                replaced |= self._floating(leaf)
        return replaced

    def raise_refusals(self) -> None:
        if self.originals.binding and self._refusals:
            first, *others = self._refusals
            more = f" {len(others)} more of the model's tensors do not fit either." if others else ""
            raise UsageError(
                f"{first}.{more} Pass the weights that this model was made from as the reference."
            )

    def source(self, tensor: Tensor, read: Tensor, site: Site) -> None:
        """Restore a storage that belongs to no model, when its part `read` is the first to be used."""
        if self.kept is not None:
            self.kept.keep("", tensor)
            if read is not tensor:  # the other run may have cast only this batch before its trace began
                self.kept.keep("", read)
        if self._any and tensor.is_floating_point() and not self.originals.binding:
            leaf = Leaf("", tensor, site, False, tensor)
            if found := self._casts.find(tensor):
                self._restore(leaf, *found)
            elif self.originals.tables and (table := self._casts.near(tensor)) is not None:
                self._restore(leaf, table, tensor.dtype)

    def piece(self, name: str, values: Tensor, start: int, site: Site) -> None:
        """Restore the elements of a parameter, from `start` on, that this rank holds."""
        if (original := self._named.get(name)) is not None:
            part = original.reshape(-1)[start : start + len(values)]
            if dtype := casts.cast_to(part, values):
                self._restore(Leaf(name, values, site, True, values), part, dtype)

    def _floating(self, leaf: Leaf) -> set[int]:
        tensor, namesake = leaf.tensor, self._namesake(leaf)
        if namesake is not None and (dtype := casts.cast_to(namesake, tensor, self._cast_to)):
            self._restore(leaf, namesake, dtype)
        elif found := self._casts.find(tensor):
            self._restore(leaf, *found)
        elif self.originals.tables and not leaf.trained and (table := self._casts.near(tensor)) is not None:
            self._restore(leaf, table, tensor.dtype)
        elif self._simulated(leaf, namesake):
            pass
        elif not self.originals.binding and tensor.dim() > 1:
            return self._merged(leaf)
        elif tensor.dtype.itemsize == 1 and self.provenance.touch(tensor).node is not None:
            pass  # quantised, and already reported
        elif namesake is not None:
            self._refusals.append(f"{leaf.name} is not the reference's rounded: {_how_far(tensor, namesake)}")
        elif leaf.trained and tensor.dtype.itemsize < 4:
            self._refusals.append(f"the reference has no {leaf.name}, and no other tensor that rounds to it")
        return set()

    def _simulated(self, leaf: Leaf, namesake: Tensor | None) -> bool:
        """Whether it is an original that was quantised and turned back into floats, or may be."""
        tensor = leaf.tensor
        for original in _near(tensor, namesake, self.originals):
            if found := simulated.fit(tensor, original):
                self._store(tensor, original)
                self._note(leaf, found.format, Standing.RESTORED, found.losses)
                return True
            if not self.originals.binding and simulated.looks_quantised(tensor, original):
                said = "its values look like levels, of a scheme that is none of the usual ones"
                self._note(leaf, "int", Standing.UNCHECKED, detail=said)
                return True
        return False

    def _namesake(self, leaf: Leaf) -> Tensor | None:
        original, corner = self._named.get(leaf.name), _torch.local_part(leaf.outer)[1]
        if original is not None and corner is not None and original.shape == leaf.outer.shape:
            return original[tuple(slice(i, i + n) for i, n in zip(corner, leaf.tensor.shape, strict=True))]
        return original

    def _merged(self, leaf: Leaf) -> set[int]:
        merge = find_merge(leaf.tensor, self.originals)
        if merge is None:
            return set()
        self._restore(leaf, merge.values, leaf.tensor.dtype)
        for name in merge.parts:
            if name == leaf.name or name not in self._own:  # a merge in place keeps the adapter
                part = self.originals.named[name]
                self._stand_in(leaf, name, part, part)
        return {id(leaf.outer)}

    def _quantised(self, leaf: Leaf, others: list[Tensor]) -> set[int]:
        stored, namesake = leaf.tensor, self._namesake(leaf)
        wider = namesake is not None and namesake.dtype.itemsize > 1
        if namesake is not None and wider and stored.is_floating_point() and casts.cast_to(namesake, stored):
            return set()
        standing, said = Standing.UNCHECKED, "no unquantised original was at hand"
        # What the original has too, such as a bias, is no scale, even if it has as many elements.
        added = [t for t in others if not (t.is_floating_point() and self._casts.find(t))]
        for name, original in self._candidates(leaf):
            unit = _roundoff([leaf.outer, original, *others, *quantised.maxima_in_fp16(original, added)])
            if fit := quantised.fit_stored(stored, original, others, unit):
                if stored.is_floating_point():
                    self._store(stored, fit.levels)
                self._stand_in(leaf, name, fit.dequantised.view(original.shape).to(original.dtype), original)
                if not stored.is_floating_point():
                    unrounded = levels.Levels(
                        fit.levels, of_weights=True, packed=fit.levels.shape != stored.shape
                    )
                    levels.attach(stored, self.provenance.touch(stored), unrounded)
                self._note(leaf, fit.format, Standing.RESTORED, fit.losses)
                return {id(tensor) for tensor in (leaf.outer, *fit.used)}
            if quantised.is_readable(stored, original, added):
                standing = Standing.MISFIT
                said = f"no scale and zero point of its module make it the rounding of the original {name}"
            elif standing is Standing.UNCHECKED:
                said = f"it could not be read as {name} rounded: it may be packed, or scaled elsewhere"
        if self.originals.binding and standing is Standing.MISFIT:
            self._refusals.append(f"{leaf.name} is not the reference's quantised: {said}")
        if any(t.is_floating_point() for t in others) or stored.is_floating_point() or namesake is not None:
            fmt = _format(stored.dtype) if stored.is_floating_point() else _integer_format(stored)
            self._note(leaf, fmt, standing, detail=said)
        return set()

    def _packed(self, label: str, parts: list[Leaf], found: libraries.Unpacked) -> set[int]:
        """A weight in a 4-bit format that its library has dequantised. `parts` hold its codes and scales."""
        codes = max(parts, key=lambda part: part.tensor.numel())._replace(name=label)
        values, book = found
        standing, said = Standing.UNCHECKED, "no unquantised original was at hand"
        candidates = list(self._candidates(codes._replace(tensor=values)))
        for name, original, laid in _laid_like(values, candidates):
            if losses := codebooks.fit(values, laid, book, _roundoff([values, original])):
                real = values if laid is original else values.mT
                self._stand_in(codes, name, real.to(original.dtype), original)
                self._note(codes, book.name, Standing.RESTORED, losses)
                return self._bypass(codes, parts, Packed(values, laid, (), error=losses.error))
            standing = Standing.MISFIT
            said = f"dequantised by its library, it is not the original {name} rounded to {book.name}"
        for name, _, laid in _laid_like(values, candidates):
            if codebooks.could_fit(values, laid, book):
                standing, said = Standing.UNCHECKED, f"it is {name} rounded only if it went through 16 bits"
        self._note(codes, book.name, standing, detail=said)
        if standing is Standing.UNCHECKED:
            for part in parts:
                if part.inside:
                    self._stand_in(part, part.name, part.tensor, part.tensor)
            return set()
        if self.originals.binding:
            self._refusals.append(f"{label} is not the reference's quantised: {said}")
        self._stand_in(codes, label, values, values)
        return self._bypass(codes, parts, Packed(values, values, ()))

    def _bypass(self, codes: Leaf, parts: list[Leaf], packed: Packed) -> set[int]:
        """The dequantised weight gets its shadow from `packed`. Any other use of the codes has none."""
        node = self._node(codes)
        assert node is not None
        self.provenance.packed.add(replace(packed, inputs=(node,)))
        for part in parts:
            self._node(part)
        self.provenance.touch(codes.tensor).lost = codes.site
        return {id(codes.outer)}

    def _candidates(self, leaf: Leaf) -> Iterator[tuple[str, Tensor]]:
        """The weights of the module of the same name and, for a port, any that resemble the levels."""
        for name, original in self._named.items():
            if original.is_floating_point() and original.dim() > 1 and original.dtype.itemsize > 1:
                beside = (
                    name.rpartition(".")[0] == leaf.site.module and original.numel() >= leaf.tensor.numel()
                )
                if beside or (leaf.name not in self._named and quantised.resembles(leaf.tensor, original)):
                    yield name, original

    def _restore(self, leaf: Leaf, original: Tensor, dtype: torch.dtype) -> None:
        if not casts.same(leaf.tensor, original):
            self._store(leaf.tensor, original)
            self._cast_to[dtype] = None
            beyond = original.isfinite() & (original.abs() > torch.finfo(dtype).max)
            self._note(leaf, _format(dtype), Standing.RESTORED, losses_of(leaf.tensor, original, beyond))

    def _store(self, tensor: Tensor, values: Tensor) -> None:
        memory.store(tensor, self.provenance.touch(tensor), values.detach())

    def _node(self, leaf: Leaf) -> int | None:
        state = self.provenance.touch(leaf.tensor)
        if state.node is None:
            self.provenance.wrote(leaf.tensor, state, leaf.site, Role.STATE, (), output=leaf.name)
        return state.node

    def _stand_in(self, leaf: Leaf, name: str, real: Tensor, shadow: Tensor) -> None:
        """Record a starting value for the leaf, by which the other run's is matched."""
        node, site = self._node(leaf), leaf.site
        summaries = self.provenance.summaries
        if shadow is real:
            value = summaries.summarise(real, real, identity=True, bag=True)
        else:
            wide = shadow.to(real.device, torch.float64)
            value = summaries.summarise(real, wide, identity=True, bag_of_shadow=True)
        self.provenance.builder.add_observation(Kind.START, name, site, value, node=node, derived=True)

    def _note(
        self, leaf: Leaf, fmt: str, standing: Standing, losses: Losses | None = None, detail: str = ""
    ) -> None:
        error, saturated, flushed = losses or (None, 0.0, 0.0)
        rounded = Rounded(
            leaf.name, leaf.site, self._node(leaf), fmt, standing, error, saturated, flushed, detail
        )
        self.provenance.builder.add_rounded(rounded)
        if error and rounded.node is not None:
            self.provenance.builder.fill_later(rounded.node, "brought", float, error)


def could_restore(ours: Originals, theirs: Originals) -> bool:
    """Whether a run that started from `ours` would get other shadows from `theirs`."""
    pool = casts.Casts(theirs.floats())
    for name, tensor in (*ours.named.items(), *(("", tensor) for tensor in ours.unnamed)):
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if found := pool.find(tensor):
            if not casts.same(tensor, found[0]):
                return True
        elif name and _is_derived(name, tensor, theirs):
            return True
    return False


def _is_derived(name: str, weight: Tensor, originals: Originals) -> bool:
    near = _near(weight, originals.named.get(name), originals)
    if any(simulated.fit(weight, t) or simulated.looks_quantised(weight, t) for t in near):
        return True
    return weight.dim() > 1 and find_merge(weight, originals) is not None


def _near(weight: Tensor, namesake: Tensor | None, originals: Originals) -> list[Tensor]:
    if weight.dtype.itemsize == 1:  # levels or scales, and no weight that was turned back into floats
        return []
    candidates = originals.named.values() if namesake is None else [namesake]
    return [original for original in candidates if simulated.is_near(weight, original)]


def _laid_like(values: Tensor, named: list[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each original, and its views in the shape of `values`. GPT-2's layers keep their weights transposed."""
    for name, original in named:
        for laid in (original, original.mT):
            if laid.shape == values.shape:
                yield name, original, laid


def _roundoff(tensors: Iterable[Tensor]) -> float:
    """Of the narrowest format that the weights may have been in on their way."""
    halves = (t.dtype for t in tensors if t.is_floating_point() and t.dtype.itemsize == 2)
    return max((torch.finfo(dtype).eps / 2 for dtype in halves), default=FP32.unit_roundoff)


def _is_largest_of_its_kind(tensor: Tensor, others: list[Tensor]) -> bool:
    """Zero points are int8 too, and far fewer than the levels."""
    return not any(quantised.holds_levels(t) and t.numel() >= 8 * tensor.numel() for t in others)


def _format(dtype: torch.dtype) -> str:
    fmt = format_of(dtype)
    return fmt.name if fmt else dtype_name(dtype)


def _integer_format(stored: Tensor) -> str:
    return integer_format(*quantised.level_range(stored))


def _how_far(tensor: Tensor, original: Tensor) -> str:
    if tensor.shape != original.shape:
        return f"its shape is {tuple(tensor.shape)}, and the reference's {tuple(original.shape)}"
    rounded = original.to(tensor.device, tensor.dtype).double()
    gap = losses_of(tensor, rounded, rounded.isinf()).error
    return f"{int((tensor.double() != rounded).sum()):,} of {tensor.numel():,} elements differ, by {gap:.1e}"
