"""`python -m jaxagents`."""

import sys

from jaxagents.cli import main

sys.exit(main())
