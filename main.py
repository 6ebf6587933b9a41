"""Opens the Fissure window. With arguments, it is the `fissure` command."""

import sys

import bootstrap

if __name__ == "__main__":
    bootstrap.enter_environment()
    from fissure.cli import main

    sys.exit(main())
