"""Running the user's code once more than the user did, without leaving a mark.

That happens to a custom op without a rule, a rule's reference and scale, the reference of a compiled graph or
a custom kernel, a step that the guard replays, and the model and loss of an experiment.

The global generators of Python, NumPy and torch are put back, and so is every generator, container, counter,
array, tensor and gradient that the code can reach. An iterator, a file, a socket, a queue or an object of a
C++ extension cannot be. Then there is no repeat: an op is listed as unchecked, an incident is
`not_reproduced`, and an experiment raises `UsageError`, unless it is a file. A custom op is also unchecked if
it draws random numbers or overwrites floats that it keeps between calls, since its shadow would hold their
rounding.

State is found by reading bytecode. So a static variable in C++, a global that is looked up by a computed
name, and effects outside the process are out of sight. What another thread does to the same objects during a
repeat is put back too.
"""
