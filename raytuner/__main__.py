"""`python -m raytuner`: the same as `raytuner`."""

import sys

from raytuner.cli import main

if __name__ == "__main__":
    sys.exit(main())
