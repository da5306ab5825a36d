"""Seeded pairs of runs whose true relation is known by construction."""
