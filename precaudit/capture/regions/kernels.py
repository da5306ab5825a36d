"""Making a region of each call of an autograd function or a Triton kernel that has a reference."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from precaudit import _torch
from precaudit.capture.intercept import patches
from precaudit.capture.intercept.unseen import Unseen
from precaudit.capture.regions import wrappers
from precaudit.capture.regions.reference import Reference
from precaudit.capture.regions.region import Region
from precaudit.rules import custom_kernels

if TYPE_CHECKING:
    from precaudit.capture.dispatch.mode import Tracer

_LAUNCH_OPTIONS = ("grid", "warmup", "num_warps", "num_stages", "num_ctas", "maxnreg")
_BOUND_EARLY = (
    "it was not held against its reference: from torch 2.14 on, a name that was bound to its apply before "
    "the trace cannot be intercepted, so call {}.apply(...) itself"
)


class CustomKernels:
    def __init__(self, tracer: "Tracer") -> None:
        self.tracer = tracer
        self._references: dict[Any, Reference] = {}
        self._running: set[Any] = set()

    def install(self, stack: ExitStack) -> None:
        Unseen(self._install_global).install(stack)

    def _install_global(self, stack: ExitStack) -> None:
        # Beneath `Function.apply`, which libraries bind to a name of their own when they are imported.
        stack.enter_context(patches.FUNCTION_APPLY.replaced(self._applying(_torch.apply_function)))

        def intercept(kernel: Any) -> None:
            if custom_kernels.is_triton(kernel):
                stack.enter_context(patches.Method(kernel, "run").wrapped(partial(self._launching, kernel)))
            elif _torch.APPLY_IS_NATIVE:
                self._intercept_natively(kernel, stack)

        for kernel in custom_kernels.references:
            intercept(kernel)
        custom_kernels.listeners.append(intercept)
        stack.callback(custom_kernels.listeners.remove, intercept)

    def _intercept_natively(self, kernel: type, stack: ExitStack) -> None:
        native = inspect.getattr_static(kernel, "apply")

        def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
            return native.__get__(None, function)(*args, **kwargs)

        def notice(node: Any) -> None:
            if self._is_traced() and kernel not in self._running:
                with self.tracer.observer.observing(custom_kernels.name_of(kernel)) as site:
                    self.tracer.builder.unaudited(site, _BOUND_EARLY.format(kernel.__name__))

        stack.enter_context(patches.Method(kernel, "apply").replaced(self._applying(apply)))
        stack.enter_context(patches.Method(*_torch.node_constructor(kernel)).replaced(notice))

    def _applying(self, original: Callable[..., Any]) -> Any:
        def apply(function: type, *args: Any, **kwargs: Any) -> Any:
            if function not in custom_kernels.references:
                return original(function, *args, **kwargs)
            return self._run(function, partial(original, function), args, kwargs)

        return classmethod(apply)

    def _launching(self, kernel: Any, run: Callable[..., Any]) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("warmup"):
                return run(*args, **kwargs)
            options = {name: kwargs.pop(name) for name in _LAUNCH_OPTIONS if name in kwargs}
            launched = []
            self._run(
                kernel, lambda *args, **kwargs: launched.append(run(*args, **kwargs, **options)), args, kwargs
            )
            return launched[0]

        return launch

    def _is_traced(self) -> bool:
        return self.tracer.open and _torch.is_dispatching(self.tracer) and not _torch.is_transforming()

    def _run(self, kernel: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tracer = self.tracer
        # A reference may call its own kernel, as one that only wraps it does.
        if not self._is_traced() or (tracer.locator.thread.replaying and kernel in self._running):
            return run(*args, **kwargs)
        inputs, layout = _torch.tree_flatten((args, kwargs))
        with tracer.observer.observing(custom_kernels.name_of(kernel)):
            inputs = wrappers.unwrapped(inputs)
        if (kernel, layout) not in self._references:
            function = partial(_call_reference, kernel, layout)
            code = [custom_kernels.references[kernel]]
            self._references[kernel, layout] = Reference(custom_kernels.name_of(kernel), function, code)
        self._running.add(kernel)
        try:
            return Region(tracer, self._references[kernel, layout], inputs).run(partial(run, *args, **kwargs))
        finally:
            self._running.discard(kernel)


def _call_reference(kernel: Any, layout: Any, *inputs: Any) -> Any:
    args, kwargs = _torch.tree_unflatten(wrappers.wrapped(inputs, layout.num_leaves), layout)
    returned = custom_kernels.references[kernel](*args, **kwargs)
    return None if custom_kernels.is_triton(kernel) else returned  # a Triton kernel only writes
