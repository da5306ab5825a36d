"""The inputs that a trace keeps of a few ops, and the script that runs such an op without precaudit.

The script exits with 1 while the fault is there, with 0 if it is not, and with 2 if it could not run. An op
is held to its fp64 result and its bounds, which are in the data file. A compiled graph is faulty if it is 16
times further from fp64 than eager mode. The inputs keep their device, strides and aliasing, and the script
restores the thread count, autocast and the backends' flags. It imports the module that defines a custom op;
`python repro.py my_kernels` names another.

It judges the kernel alone, so it exits with 0 for another formula, an underflow or a lost update. There is
none for a collective, a random op, an emulated product, an op without an fp64 reference or with several right
answers, or a graph with a higher-order op. A Triton kernel or an `autograd.Function` has one only inside a
`torch.library.custom_op`. Of an op over lists it runs one position. A fault that depends on the processor, or
on a kernel's earlier calls, may not show elsewhere.
"""
