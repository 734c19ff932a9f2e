"""`python -m raytuner.run`: the same as `raytuner run`."""

import sys

from raytuner.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
