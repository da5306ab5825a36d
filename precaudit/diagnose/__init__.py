"""Findings, verdicts and causes: pure functions of records."""
