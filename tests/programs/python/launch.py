"""launch.py SIZE COMMAND...: starts the ranks and, like torchrun, ends the others when one fails."""

import os
import subprocess
import sys
import time

size = int(sys.argv[1])


def start(rank):
    variables = {"TEST_RANK": rank, "TEST_SIZE": size}
    if "NO_RANK_VARIABLES" not in os.environ:
        variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}
    return subprocess.Popen(sys.argv[2:], env=os.environ | {name: str(value) for name, value in variables.items()})


ranks = [start(rank) for rank in range(size)]
goes_on = "LET_RANKS_GO_ON" in os.environ
while None in (statuses := [rank.poll() for rank in ranks]) and (goes_on or not any(statuses)):
    time.sleep(0.02)
if any(statuses):
    time.sleep(0.3)
    for rank in ranks:
        rank.terminate()
sys.exit(1 if any([rank.wait() for rank in ranks]) else 0)
