"""Auditing any Triton kernel against its twin: the same source, with every float type read as fp64.

`semantic`, `interpreted` and `compiled` import Triton, and are imported only once a kernel is launched.

The twin runs on fp64 copies of the arguments' whole storages, and again on their shadows. Then the real
kernel runs, untouched. An autotuner's trials are not audited. A kernel has no twin, and is listed as
unchecked, if it:

- casts the bits of a float, or a pointer to or from a float type, since fp64 has other bits;
- makes a pointer from an integer or computes with an address, which leads to the real tensors;
- has inline assembly, `tl.dot_scaled` or a function that exists only in fp32, or is written in Gluon;
- does not compile in fp64, or its fp64 tiles do not fit in shared memory;
- writes outside its tensors, or depends on what a `torch.empty` tensor held;
- is launched inside `torch.compile`, or through a compiled kernel's handle.

A cancellation inside a kernel is `undetermined` if it costs no more than a 16-bit format would. A branch on
the dtype that moves results by no more than fp16's rounding can pass for rounding. The addresses of Triton
3.6's block pointers are not checked.
"""
