"""Runs the loops of calls.cpp under DEPTH Python frames: DEPTH LIBRARY [BENCHMARK_OPTION...]."""

import ctypes
import os
import sys


def descend(frames_left):
    if frames_left > 1:
        return descend(frames_left - 1)
    words = [os.fsencode(word) for word in sys.argv[2:]]
    return ctypes.CDLL(sys.argv[2]).run_benchmarks(len(words), (ctypes.c_char_p * (len(words) + 1))(*words))


sys.exit(descend(int(sys.argv[1]) - 1))
