"""hold_table.py DRIVER HEADER: asks a driver for every entry point, in every version and with every flag.

Prints, for each answer, what the shim handed out in place of which of the driver's exports.
"""

import ctypes
import json
import re
import subprocess
import sys
from ctypes import byref, c_uint64, c_void_p
from pathlib import Path

path, header = sys.argv[1:]
driver = ctypes.CDLL(path)
libc = ctypes.CDLL("libc.so.6")
libc.dlvsym.restype = c_void_p
unhooked = ctypes.CFUNCTYPE(c_void_p, c_void_p, ctypes.c_char_p)(
    libc.dlvsym(c_void_p(libc._handle), b"dlsym", b"GLIBC_2.2.5")
)
real_resolver = ctypes.CFUNCTYPE(ctypes.c_int)(unhooked(driver._handle, b"cuGetProcAddress_v2"))


def resolve(resolver, name, version, flags):
    result = resolver(
        name.encode(), byref(address := c_void_p()), version, c_uint64(flags), byref(status := ctypes.c_int())
    )
    return address.value, (result, status.value)


listing = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True, env={"PATH": "/usr/bin"})
exports = re.findall(r" T (cu\w+)", listing)
forms = set(re.findall(r"PFN_(cu\w+?)_v(\d+)", Path(header).read_text()))
versions = sorted({int(version) for _, version in forms} | {12090, 13010, 13020, 13030, 14000})
answers = {}
for name in sorted({name for name, _ in forms}):
    own = [export for export in exports if re.fullmatch(rf"{name}(_v\d)?(_pt..)?", export)]
    for version in versions:
        for flags in range(3):
            real, real_outcome = resolve(real_resolver, name, version, flags)
            given, outcome = resolve(driver.cuGetProcAddress_v2, name, version, flags)
            assert (outcome, bool(given)) == (real_outcome, bool(real)), (name, version, flags)
            if real:
                answers.setdefault((name, real, given), []).append([version, flags])
    for export in own:
        answers[
            name, unhooked(driver._handle, export.encode()), ctypes.cast(driver[export], c_void_p).value, export
        ] = []
print(json.dumps([[*key, asked] for key, asked in answers.items()]))
