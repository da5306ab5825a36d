"""Giving tensors that were rounded before the trace began the shadows of their unrounded originals.

Quantisation counts as a cast with a scale. What is checked depends on how it was done:

- Levels stored beforehand: some scale and zero point of the same module make each level the nearest to its
  original, for the whole tensor or by row, column, group or block. Otherwise the inputs differ. The shadow
  then applies the model's own scales to the unrounded levels, so a wrong use of them is `different_math`.
- Floats that were quantised and scaled back: an absmax or min-max scale, for 2 to 8 bits or fp8, gives them.
- A quantiser inside the trace: the shadow skips its rounding and its clamp. A poor scale that is used alike
  in both directions is still rounding, and harmful if over 2% of the values saturate. One that saturates over
  25%, flushes over 99% or wraps around is `different_math`.

A quantised weight has no gradient, so the original's is not compared. Two different quantisers inside the
trace are `different_math`, unless their formats differ and clamps show that.
"""
