"""Collects the ratios and prints them as one table. A figure beyond its target fails its benchmark."""

import pytest
import torch

ROWS = []


@pytest.fixture
def figure():
    def report(what, measured, target, unit):
        ROWS.append(
            f"| {what} | {measured:.3g} {unit} | {target:g} {unit} | "
            f"{'met' if measured <= target else 'missed'} |"
        )
        assert measured <= target

    return report


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for row in ("| what | measured | target | |", "| --- | --- | --- | --- |", *ROWS):
        terminalreporter.write_line(row)
