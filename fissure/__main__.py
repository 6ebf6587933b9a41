import sys

from fissure.cli import main

sys.exit(main())
