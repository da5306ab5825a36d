"""A GPU's arithmetic on the CPU: TF32, CUDA's autocast policy, tensor cores, summation orders."""
