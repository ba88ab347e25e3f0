import sys

from metrix._cli import main

sys.exit(main())
