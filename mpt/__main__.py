"""`python -m mpt` is the `mpt` command."""

import sys

from mpt.cli import main

if __name__ == "__main__":
    sys.exit(main())
