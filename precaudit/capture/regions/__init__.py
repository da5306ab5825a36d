"""Regions: compiled graphs and custom kernels, which run untouched and are held against a reference.

A graph's reference is what Dynamo captured, before any decomposition, so it checks AOTAutograd as well as
Inductor.

- The inputs are copied, and the kernel runs with the tracer off. Then the reference is traced on the copies.
  Those, and what the reference saves for its backward pass, move to the host when a device is short of room.
- A result is sound if its error against the reference's shadow is at most 2.5 times the reference's own, plus
  a few roundings. That is asked of its norm, its largest element and its part along the result.
- Otherwise the reference runs up to seven more times under magnified noise, to see what rounding can do. Well
  beyond that, the gap is a fault. In between, or if an op chose among equal elements, it is doubtful.
- A faulty graph is narrowed by compiling runs of its ops alone. If none is wrong, as with a stale cache or a
  fault of dynamic shapes, the line is that of the result.
- A custom kernel may hide TF32 or fp16 arithmetic, so an error below 6% is a fault only if it is no noise.

Inside `torch.compile`, an `autograd.Function` is a part of the graph, and is held against its own code. A
backend without AOTAutograd is audited op by op, without its lines. A graph whose forward pass ran before the
trace, and a differentiated backward, are unchecked. `watch` works on a graph's inputs and outputs only. From
torch 2.14 on, an `apply` that was bound to a name before the trace goes straight to C++, and is unchecked.
"""
