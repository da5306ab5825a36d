"""Everyday pairs of runs on a GPU, each with its right answer."""
