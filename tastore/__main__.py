"""``python -m tastore``."""

import sys

from tastore._cli import main

if __name__ == "__main__":
    sys.exit(main())
