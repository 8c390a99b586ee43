"""JAX on small whole numbers, so that the results are exact whichever kernels XLA picks."""

import json
import sys

import jax
import numpy

if jax.default_backend() != "gpu":
    print("this JAX has no GPU backend", file=sys.stderr)
    sys.exit(77)

if sys.argv[1:] == ["too-large"]:
    jax.numpy.zeros(1 << 38).block_until_ready()


def work(matrix):
    return (matrix @ matrix.T + 1).sum(axis=0)


host = (numpy.arange(128 * 128) % 5).astype(numpy.float32).reshape(128, 128)
compiled = jax.jit(work)
results = [numpy.asarray(compiled(host)) for _ in range(3)]
correct = all((result == work(host)).all() for result in results)
print(json.dumps({"sum": float(results[-1].sum(dtype=numpy.float64)), "correct": correct}))
