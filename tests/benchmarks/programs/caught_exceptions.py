"""Prints the nanoseconds that a caught KeyError takes, in a process that has begun its GPU work."""

import ctypes
import time

ROUNDS = 200_000


def catch_many() -> float:
    empty: dict[int, int] = {}
    start = time.process_time_ns()
    for key in range(ROUNDS):
        try:
            empty[key]
        except KeyError:
            continue
    return (time.process_time_ns() - start) / ROUNDS


ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(ctypes.c_void_p()), 4096)
print(min(catch_many() for _ in range(5)))
