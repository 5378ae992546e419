"""`python -m voxtool`."""

import sys

from voxtool.cli import main

if __name__ == "__main__":
    sys.exit(main())
