"""The global module and optimizer hooks. Hooks on single modules would switch off torch's fast paths."""

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from precaudit import _torch
from precaudit.capture.devices.streams import capturing
from precaudit.capture.intercept import patches
from precaudit.capture.intercept.unseen import Unseen
from precaudit.capture.observe.frameworks import is_redirected
from precaudit.capture.observe.models import is_wrapper, join, leaves, walk, wrapped_by
from precaudit.capture.observe.observer import Observer
from precaudit.records.ops import Site
from precaudit.records.plain import altered
from precaudit.records.values import POSITION_IDS, Kind


class _Thread(threading.local):
    def __init__(self) -> None:
        self.model: nn.Module | None = None
        """The model whose call is running, with that call's number and batch size."""
        self.call = 0
        self.batch = 0
        self.by_position = False
        """Whether that call's arguments and outputs are kept by position too."""
        self.guest: nn.Module | None = None
        """The module for whose call this worker thread has entered the mode."""
        self.replicas: dict[int, str] = {}
        self.awaited: tuple[nn.Module | None, tuple[Any, ...]] | None = None
        """A module that is about to be called in compiled code, and its arguments."""


class Hooks:
    def __init__(self, observer: Observer, mode: _torch.TorchDispatchMode) -> None:
        self.observer, self.mode = observer, mode
        self.builder, self.locator = observer.builder, observer.locator
        self._owner = threading.get_ident()
        self._thread = _Thread()
        self._handles: list[RemovableHandle] = []
        self._updating = False
        self._replicated = ""
        """The name of the `DataParallel` that is running."""
        self.unseen = Unseen(self._install_global, self._entering_compiled)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._remove_gradient_hooks)
        self.unseen.install(stack)
        self._join_step()

    def _install_global(self, stack: ExitStack) -> None:
        homes = [getattr(hook, "__module__", None) or "" for hook in _torch.global_module_hooks()]
        users_hooks = not all(home.startswith("precaudit.") for home in homes)
        stack.enter_context(patches.GLOBAL_HOOK_WARNING.replaced(lambda: users_hooks))
        stack.enter_context(patches.MODULE_COMPILED.replaced(_CompiledCall(self._compiled_call)))
        stack.enter_context(register_module_forward_pre_hook(self._entering))
        stack.enter_context(register_module_forward_hook(self._leaving, always_call=True))
        stack.enter_context(register_optimizer_step_pre_hook(self._stepping))
        stack.enter_context(register_optimizer_step_post_hook(self._stepped))

    def _compiled_call(self, module: nn.Module) -> Callable[..., Any] | None:
        """What `module.compile()` has left, with the calls of the hooks that will not fire inside it."""
        compiled = vars(module).get(patches.MODULE_COMPILED.name)
        if compiled is None:
            return None

        def call(*args: Any, **kwargs: Any) -> Any:
            self._thread.awaited, output = (module, args), None
            try:
                output = compiled(*args, **kwargs)
            finally:
                self._thread.awaited = None
                self._leaving(module, args, output)
            return output

        return call

    def _entering_compiled(self) -> None:
        """Enter the module whose compiled code is about to run, and those that it only wraps."""
        awaited, self._thread.awaited = self._thread.awaited, None
        module, args = awaited or (None, ())
        while module is not None:
            self._entering(module, args)
            module = None if isinstance(module, nn.DataParallel) else wrapped_by(module)
        self._thread.awaited = None

    def _remove_gradient_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def _traced(self) -> bool:
        return _torch.is_dispatching(self.mode) and not capturing()

    def _join(self, module: nn.Module) -> bool:
        """Enter the mode in a worker thread that calls a traced model, or a `DataParallel` replica of one."""
        if threading.get_ident() == self._owner or self._thread.guest or _torch.graph_task() != -1:
            return False
        if capturing():
            return False
        if _torch.is_replica(module):
            self._thread.replicas = {id(part): name for name, part in walk(module, self._replicated)}
        elif self.observer.models.name(module) is None:
            return False
        self._thread.guest = module
        self.locator.begin_worker()
        _torch.push_mode(self.mode)
        return True

    def _name(self, module: nn.Module) -> str | None:
        name = self.observer.models.name(module)
        return self._thread.replicas.get(id(module)) if name is None else name

    def _entering(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if is_dynamo_compiling() or not (self._traced() or self._join(module)) or is_redirected(module):
            return
        compiled = type(module).__name__ == "OptimizedModule"
        self._thread.awaited = (wrapped_by(module), args) if compiled else None
        stack, thread, observer = self.locator.thread.modules, self._thread, self.observer
        recomputing = _torch.graph_task() != -1
        if not stack and not recomputing and self._name(module) is None:
            observer.meet(module)
        name = self._name(module)
        stack.append((module, name if name is not None else stack[-1][1] if stack else ""))
        if name is None or recomputing:
            return
        if isinstance(module, nn.DataParallel):
            self._replicated = name
        outermost = thread.model is None and not is_wrapper(module)
        keywords = _torch.hooked_keywords() if outermost or not args else {}
        training = getattr(module, "training", False)  # `torch.jit.freeze` removes the attribute
        learning = training and is_grad_enabled()
        with observer.observing("input") as site:
            if len(stack) == 1:
                observer.advance(site, training=learning)
                site = altered(site, step=len(self.builder.steps))
            step = self.builder.step
            (step.training if training else step.evaluating).add(name)
            if outermost:
                kind: type = type(module)
                self._call_model(
                    module,
                    name,
                    {**dict(zip(_positional(kind, len(args)), args, strict=False)), **keywords},
                    site,
                )
            if not is_wrapper(module):
                self._boundary(join(name, "<in>"), (*args, *keywords.values()), site)

    def _call_model(self, model: nn.Module, name: str, arguments: dict[str, Any], site: Site) -> None:
        thread, step = self._thread, self.builder.step
        tensors = list(leaves(arguments, name))
        thread.model, thread.call, step.calls = model, step.calls, step.calls + 1
        thread.batch = next((t.shape[0] for _, t in tensors if t.dim() and not t.is_nested), 0)
        # Decoding happens before any optimizer step, but padding and packing are there in every step.
        laid_out = any("mask" in key or key.rpartition(".")[2] in POSITION_IDS for key, _ in tensors)
        thread.by_position = not self.builder.steps or laid_out
        self.builder.rehearsing = _torch.is_rehearsal()
        if not self.builder.full:
            self._model_values(Kind.INPUT, tensors, site, identity=True, bag=True)

    def _model_values(self, kind: Kind, tensors: Any, site: Site, **options: Any) -> None:
        batch = self._thread.batch
        for name, tensor in () if self.builder.rehearsing else tensors:
            if _torch.has_memory(_torch.local_part(tensor)[0]):
                rows = batch if tensor.dim() and len(tensor) == batch else 0
                # A matrix of features has no positions.
                features = tensor.dim() == 2 and tensor.is_floating_point() and "mask" not in name
                options["by_position"] = self._thread.by_position and rows > 0 and not features
                self.observer.observe(kind, name, tensor, site, self._thread.call, rows=rows, **options)

    def _leaving(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if is_dynamo_compiling():
            return
        stack, thread = self.locator.thread.modules, self._thread
        is_innermost = bool(stack) and stack[-1][0] is module
        if not is_innermost and not any(entered is module for entered, _ in stack):
            return
        thread.awaited = None
        if (inner := wrapped_by(module)) is not None:
            self._leaving(inner, args, output)  # it is still entered if it ran as compiled code
        name = self._name(module)
        if name is not None and _torch.graph_task() == -1 and not is_wrapper(module) and not capturing():
            with self.observer.observing("output") as site:
                self._boundary(join(name, "<out>"), output, site)
                if thread.model is module:
                    self._model_values(Kind.OUTPUT, leaves(output, join(name, "output")), site)
        while stack.pop()[0] is not module:
            pass
        if thread.model is module:
            thread.model = None
        if thread.guest is module:
            _torch.pop_mode()
            self.locator.end_worker([tensor for _, tensor in leaves(output)])
            thread.guest, thread.replicas = None, {}

    def _boundary(self, name: str, values: Any, site: Site) -> None:
        """Sketch the first floating-point tensor that crosses a boundary, and later its gradient."""
        if self.observer.provenance.own_only or self.builder.full or self.builder.rehearsing:
            return
        tensor = _first_floats(values)
        call, batch = self._thread.call, self._thread.batch
        if tensor is None or not self.observer.boundary(Kind.BOUNDARY, name, tensor, site, call, batch):
            return

        def on_gradient(grad: Tensor | None) -> None:
            if grad is not None and not capturing():
                with self.observer.observing("gradient") as now:
                    here = altered(site, op=now.op, phase=now.phase, step=now.step)
                    self.observer.boundary(Kind.BOUNDARY_GRADIENT, name, grad, here, call, batch)

        if tensor.grad_fn is not None:
            _torch.never_compile(on_gradient)
            unserializable_hook(on_gradient)  # or saving the tensor warns of it
            if len(self._handles) % 1024 == 1023:
                self._handles = [handle for handle in self._handles if handle.hooks_dict_ref() is not None]
            self._handles.append(tensor.register_hook(on_gradient))

    def _stepping(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._traced():
            return None
        self._updating = True
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        with self.observer.observing("optimizer") as site:
            self.observer.before_update(optimizer, site)
        if not callable(closure):
            self._receive(optimizer)
            return None
        watched = self._after_first_call(closure, optimizer)
        return (
            (args, {**kwargs, "closure": watched})
            if "closure" in kwargs
            else ((args[0], watched, *args[2:]), kwargs)
        )

    def _join_step(self) -> None:
        """Lightning calls the model in the optimizer's closure, so a trace starts in mid-step."""
        if (optimizer := _torch.stepping_optimizer()) is not None and self.observer.models.roots:
            self._updating = True
            with self.observer.observing("optimizer") as site:
                self.observer.before_update(optimizer, site)

    def _receive(self, optimizer: Any) -> None:
        with self.observer.observing("gradient") as site:
            self.observer.received(optimizer, site)

    def _after_first_call(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        """With a closure, the gradients exist only once it has run."""
        waiting = [optimizer]

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = closure(*args, **kwargs)
            if waiting:
                self._receive(waiting.pop())
            return result

        return watched

    def _stepped(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._traced() and self._updating:  # and not a window that has opened at the end of this update
            self.observer.updated(optimizer)


def _first_floats(values: Any) -> Tensor | None:
    first = values[0] if type(values) is tuple and values else values
    if type(first) is Tensor and first.dtype.is_floating_point:  # as for nearly every module
        return first
    return next((tensor for _, tensor in leaves(values) if tensor.is_floating_point()), None)


class _CompiledCall:
    """A property in all but its type: TorchScript would try to compile a real one."""

    def __init__(self, get: Callable[[nn.Module], Any]) -> None:
        self._get = get

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        return None if module is None else self._get(module)

    def __set__(self, module: nn.Module, compiled: Any) -> None:
        vars(module)[patches.MODULE_COMPILED.name] = compiled


@cache
def _positional(kind: type[nn.Module], count: int) -> list[str]:
    """The names of `forward`'s first arguments, so that passing one by keyword changes nothing."""
    names = []
    with suppress(TypeError, ValueError, AttributeError):  # a TorchScript module's class has no `forward`
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"arg{i}" for i in range(len(names), count))]
