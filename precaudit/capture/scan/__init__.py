"""The passes over every element of a tensor. Torch code defines them, and numba and Triton have twins."""
