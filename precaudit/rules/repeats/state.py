"""The state that some code can change, saved so that a repeat starts from it and leaves no mark."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from precaudit import _torch
from precaudit.errors import Unsupported
from precaudit.rules.repeats import holders
from precaudit.rules.repeats.holders import Holder
from precaudit.rules.repeats.reach import Reach

_ONE_WAY = "it uses a {} whose state could not be put back after a repeat, so there was none"
_NUMBERS = float, Tensor, np.ndarray, np.floating


class _Saved(NamedTuple):
    target: Any
    holder: Holder
    reading: Any

    @classmethod
    def of(cls, target: Any, holder: Holder) -> "_Saved":
        return cls(target, holder, holder.read(target))

    def has_changed(self) -> bool:
        return not self.holder.same(self.holder.read(self.target), self.reading)


class State:
    """The global generators, and everything that can be reached from some functions, modules or ops."""

    def __init__(
        self, roots: Iterable[Any] = (), *, spared: Collection[int] = (), only_torch: bool = False
    ) -> None:
        """The tensors whose `id` is `spared` are not copied, because the caller protects them.

        With `only_torch`, Python's and NumPy's generators are left out, as for one of torch's functions.
        """
        self._roots, self._spared, self._only_torch = list(roots), spared, only_torch
        self._saved: dict[Any, _Saved] = {}
        with _torch.unobserved():
            reach = Reach([*self._roots, *_global_generators(only_torch)])
            self.objects = [value for key, value in reach.objects.items() if key not in spared]
            for key, binding in reach.bindings.items():
                self._saved[key] = _Saved.of(binding, holders.BINDING)
            for value in self.objects:
                for holder in holders.holders(value):
                    self._saved[id(value), id(holder)] = _Saved.of(value, holder)
        self.one_way = [value for value in self.objects if holders.is_one_way(value)]
        """What was reached, and cannot be put back."""

    @property
    def storages(self) -> set[int]:
        """Of the tensors that were reached."""
        return {_torch.storage_id(s.target) for s in self._saved.values() if s.holder is holders.TENSOR}

    def now(self) -> "State":
        """The present state of the same code."""
        return State(self._roots, spared=self._spared, only_torch=self._only_torch)

    def restore(self) -> None:
        """Only what has changed is written."""
        with _torch.unobserved():
            for saved in self._saved.values():
                if saved.has_changed():
                    saved.holder.write(saved.target, saved.reading)

    def has_drawn(self) -> bool:
        """Whether any generator has moved since."""
        with _torch.unobserved():
            return any(
                s.has_changed() for s in self._saved.values() if s.holder in holders.GENERATORS.values()
            )

    def has_lost_numbers(self) -> bool:
        """Whether a float, an array or a tensor has been changed or replaced since. A cache only grows."""
        numbers = {id(value) for value in self.objects if issubclass(type(value), _NUMBERS)}
        if not numbers:
            return False
        with _torch.unobserved():
            if not numbers <= Reach(self._roots).objects.keys():
                return True
            arrays = [s for s in self._saved.values() if s.holder in (holders.TENSOR, holders.ARRAY)]
            return any(saved.has_changed() for saved in arrays)

    def check(self) -> None:
        """Raises `Unsupported` if a repeat might leave a mark."""
        if self.one_way:
            raise Unsupported(_ONE_WAY.format(type(self.one_way[0]).__name__))

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Run a block from this state, and then return to the present one."""
        self.check()
        present = self.now()
        present.check()
        try:
            with _torch.unobserved():
                for key in self._saved.keys() - present._saved.keys():  # something else may still hold these
                    present._saved[key] = _Saved.of(*self._saved[key][:2])
                for key, saved in self._saved.items():
                    if not saved.holder.same(present._saved[key].reading, saved.reading):
                        saved.holder.write(saved.target, saved.reading)
            yield
        finally:
            present.restore()

    def repeat(self, work: Callable[[], Any]) -> Any:
        """What `work` returns from this state. A result that lies in a workspace of its own is copied out."""

        def own(value: Any) -> Any:
            shared = isinstance(value, Tensor) and _torch.has_memory(value)
            return value.clone() if shared and _torch.storage_id(value) in storages else value

        with self.revisited():
            returned, storages = work(), self.storages
            return _torch.tree_map(own, returned) if storages else returned


def _global_generators(only_torch: bool) -> list[Any]:
    """Python's and NumPy's are the objects that their modules' functions are bound to."""
    others = [] if only_torch else [random.getstate, np.random.get_state]
    bound = [function.__self__ for function in others]  # type: ignore[attr-defined]
    return [*bound, torch.default_generator, *torch.cuda.default_generators]
