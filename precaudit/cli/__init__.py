"""The `precaudit` command. A subcommand is imported only when it runs, so that `--help` answers at once."""

import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from precaudit.cli.arguments import parse
from precaudit.cli.console import Status, say
from precaudit.errors import PrecauditError


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if argv is None else argv)
    options.is_program = argv is None  # and not a call from within a program that goes on afterwards
    try:
        return int(import_module(f"precaudit.cli.{options.command}").main(options))
    except PrecauditError as error:
        say(f"error: {error}")
        return Status.USAGE
    except KeyboardInterrupt:
        if options.is_program:  # Python then dies of SIGINT, by which a shell knows to end its loop
            sys.excepthook = lambda *_: None
            raise
        return Status.INTERRUPTED
    except Exception:  # Python would exit with 1, which means a real difference
        traceback.print_exc()
        say("this is a bug in precaudit, not a result.")
        return Status.BUG
