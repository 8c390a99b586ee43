"""A slow network file system that can stall: a FUSE mount, or a stand-in where mounting is refused.

The stand-in is a plain folder that refuses shared mappings, and its stall is a stopped copier. It cannot show that the
job itself keeps away from the folder. TEST_WITHOUT_FUSE=1 chooses it.
"""

import contextlib
import json
import os
import signal
import subprocess
import threading
import warnings
from pathlib import Path

from harness import GPUTRACE, PATIENCE, PROGRAMS, SHIM, Report, is_gone


class Network:
    def __init__(self, host):
        self.host = host
        self.folder, self.store, self.control, self.local = (
            host.folder / name for name in ("shared folder", "store", "control", "local")
        )
        for folder in (self.folder, self.store, self.control, self.local):
            folder.mkdir()
        self.spool = self.local / f"gputrace-{os.geteuid()}"
        host.environment["GPUTRACE_SPOOL"] = str(self.local)
        self.options = {"GPUTRACE_OUTPUT": f"{self.folder}/"}
        self.stalled = threading.Event()
        self.server = None if os.environ.get("TEST_WITHOUT_FUSE") else self.mount()
        if self.server is None:
            self.store = self.folder
            self.options |= {
                "preload": f"{SHIM}:{PROGRAMS}/libno_shared_mappings.so",
                "NO_SHARED_MAPPINGS": self.folder,
            }

    def mount(self):
        server = subprocess.Popen([PROGRAMS / "slow_fs", self.store, self.control, self.folder])
        self.host.services.add(server.pid)
        self.host.wait_until(lambda: server.poll() is not None or os.path.ismount(self.folder))
        if server.poll() is None:
            return server
        warnings.warn("FUSE cannot be mounted here, so a stand-in is used", stacklevel=1)
        return None

    def copiers(self):
        """Those of this test, known by their spool file."""
        found = []
        for command in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                if f"libgputrace.so\0{self.spool}/".encode() in command.read_bytes():
                    found.append(int(command.parent.name))
        return found

    def signal_copiers(self, number):
        copiers = self.copiers()
        for pid in copiers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return copiers

    def kill_copiers(self):
        while copiers := self.signal_copiers(signal.SIGKILL):
            self.host.wait_until(lambda copiers=copiers: all(map(is_gone, copiers)))

    def stall(self):
        (self.control / "stall").touch()
        self.stalled.set()
        if self.server is None:
            self.signal_copiers(signal.SIGSTOP)
            self.stopper = threading.Thread(target=self.keep_copiers_stopped)
            self.stopper.start()

    def keep_copiers_stopped(self):
        while self.stalled.is_set():
            self.signal_copiers(signal.SIGSTOP)
        self.signal_copiers(signal.SIGCONT)

    def resume(self):
        if not self.stalled.is_set():
            return
        (self.control / "stall").unlink()
        self.stalled.clear()
        if self.server is None:
            self.stopper.join()

    def spooled(self):
        return sorted(self.spool.glob("*"))

    def copies(self):
        return sorted(self.store.glob("trace*.bin"))

    def wait_until_delivered(self):
        self.host.wait_until(lambda: not self.spooled() and not self.copiers())

    def bytes_written_by(self, pid):
        return int(dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())["wchar"])

    def elsewhere(self, *arguments):
        """Runs the tool as on another host, with another boot id and no spool, on what has reached the server."""
        boot_id = self.control / "boot_id"
        boot_id.write_text("another\n")
        hide = f'mount --bind "{boot_id}" /proc/sys/kernel/random/boot_id && exec "$@"'
        result = subprocess.run(
            ["unshare", "-rm", "sh", "-c", hide, "-", GPUTRACE, *arguments, self.store],
            env=self.host.environment | {"GPUTRACE_SPOOL": "/absent"},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode in (0, 1, 3), result.stderr
        return result.stdout

    def report_elsewhere(self):
        return Report(json.loads(self.elsewhere("report", "--format", "json")))

    def events_elsewhere(self, *arguments):
        return [json.loads(line) for line in self.elsewhere("dump", "--format", "jsonl", *arguments).splitlines()]

    def close(self):
        self.resume()
        self.host.kill_all()
        if self.server is not None:
            self.server.terminate()
            self.server.wait(PATIENCE)
