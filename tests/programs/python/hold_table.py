"""hold_table.py DRIVER HEADER: asks a driver for every entry point in every version and with every flag.

It asks both past the shim and through it, and prints each different pair of answers.
"""

import ctypes
import json
import re
import subprocess
import sys
from ctypes import byref, c_uint64, c_void_p
from pathlib import Path

path, header = sys.argv[1:]
driver, libc = ctypes.CDLL(path), ctypes.CDLL("libc.so.6")
libc.dlvsym.restype = c_void_p
real_dlsym = libc.dlvsym(c_void_p(libc._handle), b"dlsym", b"GLIBC_2.2.5")
unhooked = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)(real_dlsym)
real_resolver = ctypes.CFUNCTYPE(ctypes.c_int)(unhooked(driver._handle, b"cuGetProcAddress_v2"))


def resolve(resolver, name, version, flags):
    address, status = c_void_p(), ctypes.c_int()
    result = resolver(name.encode(), byref(address), version, c_uint64(flags), byref(status))
    return address.value, (result, status.value)


listing = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True, env={"PATH": "/usr/bin"})
exports = {unhooked(driver._handle, name.encode()): name for name in re.findall(r" T (cu\w+)", listing)}
forms = set(re.findall(r"PFN_(cu\w+?)_v(\d+)", Path(header).read_text()))
versions = sorted({int(version) for _, version in forms} | {12090, 13030, 13090})
answers = {}
for name in sorted({name for name, _ in forms}):
    for version in versions:
        for flags in range(3):
            real, real_outcome = resolve(real_resolver, name, version, flags)
            given, outcome = resolve(driver.cuGetProcAddress_v2, name, version, flags)
            assert (outcome, bool(given)) == (real_outcome, bool(real)), (name, version, flags)
            if real:
                by_dlsym = ctypes.cast(driver[exports[real]], c_void_p).value
                answer = {"export": exports[real], "real": real, "given": given, "by_dlsym": by_dlsym}
                answers.setdefault((real, given), answer | {"request": [name, version, flags]})
# Look-ups alone leave no trace.
driver.cuInit(0)
print(json.dumps(list(answers.values())))
