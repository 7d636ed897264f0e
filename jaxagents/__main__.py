"""`python -m jaxagents`."""

import sys

from jaxagents.cli.launch import launch

sys.exit(launch())
