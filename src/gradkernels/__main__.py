"""`python -m gradkernels`."""

import sys

from gradkernels._cli.command import main

if __name__ == "__main__":
    sys.exit(main())
