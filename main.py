"""Opens the Fissure window. With arguments, it is the `fissure` command."""

import sys

from fissure.cli import main

if __name__ == "__main__":
    sys.exit(main())
