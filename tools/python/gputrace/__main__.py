"""`python -m gputrace` is the gputrace command."""

import os
import sys

from .command import find_command

os.execvp(find_command(), ["gputrace", *sys.argv[1:]])
