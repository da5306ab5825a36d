"""Shadows across ranks: collectives, sends and receives, and the check that replicas agree.

Each collective is repeated in fp64 on the shadows, which adds about twice its traffic for fp32 tensors, and
twice that for a reduce-scatter. Sends and receives go through the store, which suits only a few steps. Sparse
and complex tensors, computed values sent as bytes, DDP's C++ compression hooks, and a pre-multiplied sum that
is started on the process group itself are listed as unchecked.

Every rank of a group must trace the same collectives, with the same `exhaustive` and `own_only`. If one does
not, the user's collective still completes. After the timeout its result is unchecked, and a `RankError` names
the rank.
"""
