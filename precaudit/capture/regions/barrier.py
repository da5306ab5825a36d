"""Stopping a reference before it writes to a tensor of the real run."""

from typing import Any

from precaudit import _torch
from precaudit.errors import Unsupported
from precaudit.rules.call import Call, tensors_in

_WRITES = "its reference writes to a tensor that is not among its arguments; pass that tensor to the kernel"


class Barrier(_torch.QuickMode):
    """Putting the values back would not do: the reference's result would have hidden the kernel's."""

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self.storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, _torch.OpOverload):
            call = Call.bind(func, args, kwargs)
            for tensor in tensors_in([call.args.get(name) for name in call.op.written]):
                if _torch.has_memory(tensor) and _torch.storage_id(tensor) in self.storages:
                    raise Unsupported(_WRITES)
        return func(*args, **(kwargs or {}))
