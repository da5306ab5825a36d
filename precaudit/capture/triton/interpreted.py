"""A twin in Triton's interpreter."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

from precaudit.capture.intercept.patches import Method
from precaudit.capture.triton.launch import Launch
from precaudit.capture.triton.semantic import FP32_ONLY, WideSemantic
from precaudit.capture.triton.twin import Facts


def run(launch: Launch, arguments: dict[str, Any], ends: int, facts: Facts) -> None:
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    kernel, wide = launch.kernel, WideSemantic(interpreter_builder, ends, facts)

    def attribute(semantic: Any, name: str) -> Any:
        is_interpreting = object.__getattribute__(semantic, "__dict__").get("builder") is interpreter_builder
        return object.__getattribute__(wide if is_interpreting else semantic, name)

    with ExitStack() as stack:
        # The interpreter has made instances of this class that it keeps out of reach. All must act as ours.
        stack.enter_context(Method(TritonSemantic, "__getattribute__").replaced(attribute))
        for name, substitute in FP32_ONLY.items():
            for module in (tl, tl.math):
                stack.enter_context(Method(module, name).replaced(getattr(tl.math, substitute)))
        stack.enter_context(np.errstate(all="ignore"))
        # Not `kernel.run`, which would call the user's hooks again.
        executor = GridExecutor(kernel.rewrite(), kernel.arg_names, tuple(launch.grid))
        # As in a compiled kernel. Python would fold a number with the constants that it meets, unseen.
        numbers = {
            name: tl.tensor(interpreter_builder.get_fp64(value), tl.float64)
            for name, value in arguments.items()
            if isinstance(value, float) and name not in executor.constexprs
        }
        executor(**arguments | numbers)
