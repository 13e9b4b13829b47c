"""`python -m hetmvc`."""

import sys

from hetmvc.cli import program

if __name__ == "__main__":
    sys.exit(program())
