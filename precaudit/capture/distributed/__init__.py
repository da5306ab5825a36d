"""Shadows across ranks: collectives, sends and receives, and the check that replicas agree."""
