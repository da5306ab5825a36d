"""`precaudit demo`."""

from argparse import Namespace

from precaudit.cli.console import Status
from precaudit.experiments.questions import demo


def main(options: Namespace) -> Status:
    demo()
    return Status.CLEAN
