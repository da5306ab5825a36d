"""`python -m precaudit.experiments.questions 3` answers one question."""

import argparse

from precaudit.experiments.questions import QUESTIONS, demo

parser = argparse.ArgumentParser(description="Answer one of the demo's questions.")
parser.add_argument("number", type=int, choices=range(1, len(QUESTIONS) + 1))
demo([parser.parse_args().number])
