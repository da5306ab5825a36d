"""What each collective does, in terms of the three exchanges that its shadow needs."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precaudit.rules.call import Call
from precaudit.rules.registry import Unsupported


@dataclass
class Plan:
    reads: list[Tensor]
    writes: list[Tensor]

    def exchange(self, gloo: Any, parts: list[Tensor], sizes: list[int]) -> list[Tensor]:
        """Given flat stand-ins for `reads` on the host, return those for `writes`, of these `sizes`."""
        raise NotImplementedError


@dataclass
class Reduction(Plan):
    op: Any
    keeps: list[int]
    """For each of `writes`, the position in `reads` whose reduction it receives."""

    @property
    def sums(self) -> bool:
        return self.op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)

    def exchange(self, gloo: Any, parts: list[Tensor], sizes: list[int]) -> list[Tensor]:
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if self.sums else self.op
        gloo.allreduce([flat], options).wait()
        if self.op == dist.ReduceOp.AVG:
            flat = flat / gloo.size() if flat.is_floating_point() else flat // gloo.size()
        reduced = flat.split([len(part) for part in parts])
        return [reduced[i] for i in self.keeps]


@dataclass
class Broadcast(Plan):
    root: int

    def exchange(self, gloo: Any, parts: list[Tensor], sizes: list[int]) -> list[Tensor]:
        flat = torch.cat(parts) if parts else torch.empty(sum(sizes), dtype=_wide(self.writes[0]))
        options = dist.BroadcastOptions()
        options.rootRank = self.root
        gloo.broadcast([flat], options).wait()
        return list(flat.split(sizes)) if sizes else []


@dataclass
class Routing(Plan):
    """Any movement of data. Each list has one entry for each rank."""

    sends: list[list[int]] = field(default_factory=list)
    """The positions in `reads` that go to it."""
    receives: list[int] = field(default_factory=list)
    """How many of `writes`, in order, come from it."""

    def exchange(self, gloo: Any, parts: list[Tensor], sizes: list[int]) -> list[Tensor]:
        dtype = _wide((self.reads or self.writes)[0])
        outgoing = torch.cat([torch.empty(0, dtype=dtype), *(parts[i] for sent in self.sends for i in sent)])
        incoming, left = torch.empty(sum(sizes), dtype=dtype), iter(sizes)
        from_each = [sum(next(left) for _ in range(count)) for count in self.receives]
        to_each = [sum(len(parts[i]) for i in sent) for sent in self.sends]
        gloo.alltoall_base(incoming, outgoing, from_each, to_each, dist.AllToAllOptions()).wait()
        return list(incoming.split(sizes)) if sizes else []


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.is_floating_point() else torch.int64


def _chunks(tensor: Tensor, size: int, rows: list[int] | None = None) -> list[Tensor]:
    if rows:
        return list(tensor.split(rows))
    return list(tensor.view(size, tensor.numel() // size))


def _reduce_op(call: Call) -> Any:
    op = dist.ReduceOp.RedOpType(call["reduce_op"].op())
    if op == dist.ReduceOp.PREMUL_SUM:
        raise Unsupported("the factor of a pre-multiplied sum cannot be read")
    return op


def _gathering(inputs: list[Tensor], outputs: list[list[Tensor]], size: int) -> Routing:
    """`outputs[i][r]` receives rank `r`'s `inputs[i]`."""
    writes = [parts[rank] for rank in range(size) for parts in outputs]
    return Routing(inputs, writes, [list(range(len(inputs)))] * size, [len(inputs)] * size)


def _scattering(call: Call, inputs: list[list[Tensor]], outputs: list[Tensor], rank: int) -> Reduction:
    size = len(inputs[0])
    reads = [part for parts in inputs for part in parts]
    return Reduction(reads, outputs, _reduce_op(call), [i * size + rank for i in range(len(outputs))])


def plan(call: Call, rank: int, size: int) -> Plan:
    name = call.op.base.strip("_")
    first, second = (call[argument] for argument in call.op.names[:2])
    root = call.get("root_rank")
    each = [[i] for i in range(size)]
    if name in ("allreduce", "allreduce_coalesced", "reduce"):
        keeps = list(range(len(first))) if root in (None, rank) else []
        return Reduction(first, [first[i] for i in keeps], _reduce_op(call), keeps)
    if name == "reduce_scatter":
        return _scattering(call, second, first, rank)
    if name == "reduce_scatter_base":
        return _scattering(call, [_chunks(second, size)], [first], rank)
    if name == "reduce_scatter_tensor_coalesced":
        return _scattering(call, [_chunks(tensor, size) for tensor in second], first, rank)
    if name == "broadcast":
        return Broadcast(first, [], root) if rank == root else Broadcast([], first, root)
    if name == "allgather":
        return _gathering(second, first, size)
    if name == "allgather_coalesced":
        return _gathering(second, [list(parts) for parts in zip(*first, strict=True)], size)
    if name == "allgather_base":
        return _gathering([second], [_chunks(first, size)], size)
    if name == "allgather_into_tensor_coalesced":
        return _gathering(second, [_chunks(tensor, size) for tensor in first], size)
    if name == "alltoall":
        return Routing(second, first, each, [1] * size)
    if name == "alltoall_base":
        reads = _chunks(second, size, call["input_split_sizes"])
        return Routing(reads, _chunks(first, size, call["output_split_sizes"]), each, [1] * size)
    at_root = [int(other == root) for other in range(size)]
    if name == "gather":
        writes = first[0] if rank == root else []
        return Routing(second, writes, [[0] * n for n in at_root], [int(rank == root)] * size)
    if name == "scatter":
        return (
            Routing(second[0], first, each, at_root)
            if rank == root
            else Routing([], first, [[]] * size, at_root)
        )
    raise Unsupported("this collective has no rule")
