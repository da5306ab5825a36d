"""A twin on a GPU. It is compiled apart from the kernel, and is in none of Triton's caches."""

import os
import re
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import triton
import triton.language as tl
from triton.compiler import ASTSource, make_backend
from triton.compiler.code_generator import CodeGenerator
from triton.runtime import driver, jit

from precaudit.capture.intercept.patches import Method
from precaudit.capture.triton.launch import Launch
from precaudit.capture.triton.semantic import ASSEMBLY, FP32_ONLY, WideSemantic
from precaudit.capture.triton.twin import Facts
from precaudit.errors import Unsupported

_KEPT_OPTIONS = ("num_warps", "extern_libs", "launch_cooperative_grid")
_NARROW_SCALAR = re.compile(r"fp32|fp16|bf16")
_NARROW_IR = re.compile(r"[ <x(](bf16|f16|f32|f8E\w+)\b")
_ASSEMBLY_IR = re.compile(r"\btt\.\w*inline_asm")
_QUOTED = re.compile(r'"[^"\n]*"')

_twins: "WeakKeyDictionary[Any, dict[Any, tuple[Any, Facts]]]" = WeakKeyDictionary()
"""For each kernel and specialisation: the compiled twin, or the type of the error that compiling raised."""


def run(launch: Launch, arguments: dict[str, Any], ends: int, facts: Facts) -> None:
    twin = compile_twin(launch, arguments, ends, facts, driver.active.get_current_target())
    try:
        twin[(*launch.grid, 1, 1)[:3]](*arguments.values())
    except triton.OutOfResources:
        facts.refusal = "in fp64 its blocks are too large for the GPU; smaller blocks would get a twin"
        raise


def compile_twin(launch: Launch, arguments: dict[str, Any], ends: int, facts: Facts, target: Any) -> Any:
    """Needs no GPU. `facts` is filled in, also if this fails."""
    kernel, backend = launch.kernel, make_backend(target)
    if kernel.is_gluon():
        raise Unsupported("it is written in Gluon, whose layouts are made for one dtype")
    # A pipeline would hold several fp64 tiles in shared memory at once.
    options = {name: launch.options[name] for name in _KEPT_OPTIONS if name in launch.options}
    options["num_stages"] = 1
    # Triton's own binder, so that the twin has the constants that the real launch has, such as a stride of 1.
    bind = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, _ = bind(**arguments)
    specialisation = [(_widened(kind), known) for kind, known in specialisation]
    key = kernel.cache_key, jit.compute_cache_key({}, specialisation, options), ends, target
    known = _twins.setdefault(kernel, {})
    if key not in known:
        _, *description = kernel._pack_args(backend, dict(options), bound, specialisation, options)
        source = _WideSource(kernel, *description)
        source.ends, source.facts, source.unique = ends, Facts(), uuid.uuid4().hex
        try:
            known[key] = _compiled(source, target, options), source.facts
        except Exception as error:  # compiling is slow, and would fail again at every launch
            known[key] = type(error), source.facts
    twin, found = known[key]
    vars(facts).update(vars(found))
    if isinstance(twin, type):
        raise Unsupported(twin.__name__)
    return twin


def _widened(kind: Any) -> Any:
    """The type of an argument. Its tensors are in fp64 already."""
    if isinstance(kind, tuple):
        return tuple.__new__(type(kind), map(_widened, kind))
    return _NARROW_SCALAR.sub("fp64", kind)


def _compiled(source: "_WideSource", target: Any, options: dict[str, Any]) -> Any:
    twin = triton.compile(source, target=target, options=options)
    # It has an address of this process built in, so its files are of no use to another.
    paths = list(twin.metadata_group.values())
    index = os.path.join(os.path.dirname(paths[0]), f"__grp__{source.name[:150]}.json")
    with suppress(OSError):
        for path in [*paths, index]:
            os.remove(path)
        os.rmdir(os.path.dirname(index))
    return twin


class _WideSource(ASTSource):
    ends: int
    facts: Facts
    unique: str

    def hash(self) -> str:
        """With the kernel's own, a twin could be taken for the user's launch on fp64 tensors."""
        return self.unique

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with Method(CodeGenerator, "__init__").replaced(self._widening(CodeGenerator.__init__)):
            module = super().make_ir(*args, **kwargs)
        text = _QUOTED.sub("", str(module))
        if _ASSEMBLY_IR.search(text):  # from inside one of Triton's own functions
            self.facts.refusal = ASSEMBLY
        elif narrow := _NARROW_IR.search(text):
            self.facts.refusal = f"it has a value that can only be computed in {narrow[1]}"
        if self.facts.refusal:
            raise Unsupported(self.facts.refusal)
        return module

    def _widening(self, original: Callable[..., None]) -> Callable[..., None]:
        """Each function that the kernel calls gets a generator of its own."""
        thread = threading.get_ident()
        substitutes = {id(getattr(tl.math, name)): getattr(tl.math, wide) for name, wide in FP32_ONLY.items()}

        def initialise(generator: Any, *args: Any, **kwargs: Any) -> None:
            original(generator, *args, **kwargs)
            if threading.get_ident() != thread:  # the user is compiling a real kernel meanwhile
                return
            generator.semantic = WideSemantic(generator.builder, self.ends, self.facts)
            call = generator.call_Function

            def call_in_fp64(node: Any, function: Any, *rest: Any) -> Any:
                if function is tl.inline_asm_elementwise:
                    generator.semantic.refuse(ASSEMBLY)
                return call(node, substitutes.get(id(function), function), *rest)

            generator.call_Function = call_in_fp64

        return initialise
