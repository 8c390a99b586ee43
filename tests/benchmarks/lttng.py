"""An LTTng session of our own that records like the shim: into a ring in memory, overwriting the oldest."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness import BUILD, MIB, default_environment, measure, require, scratch

# Root's daemon is the machine's. As any other user, LTTNG_HOME gives us one of our own.
AS_USER = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []


@contextmanager
def session() -> Iterator[list[str]]:
    """Yields the words to put before a command that is to be recorded."""
    with scratch() as home:
        prefix = [*AS_USER, "env", f"LTTNG_HOME={home}"]
        with subprocess.Popen(
            [*prefix, "lttng-sessiond", "--no-kernel", "--quiet"], env=default_environment()
        ) as daemon:
            try:
                client = [*prefix, "lttng", "--no-sessiond"]
                while subprocess.run([*client, "list"], capture_output=True).returncode != 0:
                    require(daemon.poll() is None, "lttng-sessiond did not start")
                    time.sleep(0.1)
                for words in (
                    f"create --snapshot --output={home}/trace",
                    "enable-channel --userspace --subbuf-size=2M --num-subbuf=4 ring",
                    "add-context --userspace --channel=ring --type=vtid",
                    "enable-event --userspace --channel=ring launches:*",
                    "start",
                ):
                    measure([*client, *words.split()])
                yield [*prefix, f"LD_PRELOAD={BUILD / 'benchmarks/liblttng_tracer.so'}"]
                measure([*client, "snapshot", "record"])
                recorded = sum(file.stat().st_size for file in home.glob("trace/**/ring_*"))
                require(recorded > MIB, "LTTng recorded no launches")
            finally:
                daemon.terminate()
