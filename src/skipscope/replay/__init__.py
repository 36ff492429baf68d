"""Records the passes of the user's own loop within a budget, and runs them again without the user's code."""

import logging

LOG = logging.getLogger("skipscope.watch")
