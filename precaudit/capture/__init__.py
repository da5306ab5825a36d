"""Watching a run: the dispatch mode, shadow memory, sites and observations."""
