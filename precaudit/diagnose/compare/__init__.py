"""Comparing two runs. `verdict.py` holds the order of the decisions."""
