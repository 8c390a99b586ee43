"""CuPy on whole numbers, whose results are exact; or with `too-large`, an array that cannot fit."""

import json
import sys

import cupy
import numpy

SOURCE = 'extern "C" __global__ void add_index(float* values) { values[threadIdx.x] += threadIdx.x; }'

if sys.argv[1] == "too-large":
    cupy.empty(2 * cupy.cuda.Device().mem_info[1], dtype=cupy.uint8)
    sys.exit()

host = (numpy.arange(256) % 7).astype(numpy.float32)
values = cupy.asarray(host) * 2
cupy.RawKernel(SOURCE, "add_index")((1,), (256,), (values,))
matrix = values.reshape(16, 16)
result = (matrix @ matrix).get()
expected = (host * 2 + numpy.arange(256)).reshape(16, 16)
print(json.dumps({"sum": float(values.sum()), "correct": bool((result == expected @ expected).all())}))
