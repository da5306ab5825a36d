"""`python -m precaudit`."""

import sys

from precaudit.cli import main

if __name__ == "__main__":
    sys.exit(main())
