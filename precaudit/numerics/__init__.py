"""Formats, rounding, ULPs, statistics, error bounds and sketches."""
