"""Headless Chromium, cut off from every network; and jobs with something to see in them."""

import contextlib
import importlib
import shutil
import struct
import subprocess
import sys

from harness import CACHE, PATIENCE

PACKAGES = CACHE / "browser/packages"
NVTX_HEADERS = CACHE / "torch13/packages/nvidia/cu13/include"
HOSTILE = "</script><img src=x onerror=alert(1)><!--<script>\"'&amp;{}`\u202e"


@contextlib.contextmanager
def chromium():
    sys.path.append(str(PACKAGES))
    with importlib.import_module("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"],
            timeout=PATIENCE * 1000,
        )


@contextlib.contextmanager
def new_page(browser, **options):
    with browser.new_context(service_workers="block", viewport={"width": 1280, "height": 900}, **options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


def build_nvtx(host):
    """Makes ./libnvtx.so, through which a script can open ranges."""
    source = """
        #include <nvtx3/nvToolsExt.h>
        void push(const char* name) { nvtxRangePushA(name); }
        void pop(void) { nvtxRangePop(); }
        int start(const char* name) { return nvtxRangeStartA(name); }
        void end(int id) { nvtxRangeEnd(id); }
    """
    command = ["gcc", "-shared", "-fPIC", f"-I{NVTX_HEADERS}", host.script(source, "nvtx.c"), "-o", "libnvtx.so"]
    subprocess.run(command, cwd=host.folder, check=True)


def record_kernel_runs(host):
    """A trace with two runs of `scale`, of which the second has lost its launch.

    Nothing runs on the simulated GPUs, so two ranges are rewritten into runs; the records have the same layout.
    """
    build_nvtx(host)
    script = host.script("""
        from gpu import *
        nvtx, memory = ctypes.CDLL("./libnvtx.so"), allocate()
        check(extension().scale_into(memory, memory))
        nvtx.push(b"_Z5scalePfPKfi"), nvtx.push(b"_Z5scalePfPKfi")
    """)
    host.run(sys.executable, script, status=0, GPUTRACE_BUFFER="256K")
    path = host.folder / "trace.bin"
    data = bytearray(path.read_bytes())
    thread = struct.pack("<i", host.report()["processes"][0]["pid"])
    records = [at for at in range(4096, len(data), 8) if data[at + 12 : at + 16] == thread]
    kinds = {"launch": 1, "kernel-run": 36, "open-range": 37}
    (launched,) = {struct.unpack_from("<Q", data, at + 24)[0] for at in records if data[at + 2] == kinds["launch"]}
    for number, at in enumerate(at for at in records if data[at + 2] == kinds["open-range"]):
        data[at + 2] = kinds["kernel-run"]
        begin = launched + 1_000_000 * (2 * number + 1)
        struct.pack_into("<h", data, at + 6, 0)
        struct.pack_into("<4Q", data, at + 24, begin, begin + 1_000_000, 7, 0 if number else launched)
    path.write_bytes(data)
