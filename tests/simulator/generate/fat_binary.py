"""Compiles PTX for every GPU generation and writes the fat binary as C, in the sections that nvcc uses.

Usage: fat_binary.py PTXAS INPUT.ptx OUTPUT.c
"""

import struct
import subprocess
import sys
from pathlib import Path

GENERATIONS = [50, 60, 70, 80, 90, 100, 120]
PTX, CUBIN = 1, 2


def entry(kind: int, sm: int, version: tuple[int, int], code: bytes) -> bytes:
    padded = code + bytes(8 - len(code) % 8)
    major, minor = version
    return struct.pack("<HHIQ8xHHI8xQ16x", kind, 0x0101, 64, len(padded), minor, major, sm, 0x11) + padded


def main(ptxas: str, source: Path, output: Path) -> None:
    entries = entry(PTX, 50, (6, 0), source.read_bytes())
    cubin = output.with_suffix(".cubin")
    for sm in GENERATIONS:
        subprocess.run([ptxas, f"-arch=sm_{sm}", source, "-o", cubin], check=True)
        entries += entry(CUBIN, sm, (1, 7), cubin.read_bytes())
    cubin.unlink()
    image = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
    output.write_text(
        '__attribute__((section(".nv_fatbin"), aligned(8)))\n'
        f"static const unsigned char image[] = {{{','.join(map(str, image))}}};\n"
        '__attribute__((section(".nvFatBinSegment")))\n'
        "struct { int magic, version; const void *image, *unused; }\n"
        "sim_fat_binary_wrapper = {0x466243b1, 1, image, 0};\n"
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
