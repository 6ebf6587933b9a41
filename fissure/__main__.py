import multiprocessing
import sys

from fissure.cli import main

if __name__ == "__main__":
    multiprocessing.freeze_support()  # a frozen app starts its local workers through itself
    sys.exit(main())
