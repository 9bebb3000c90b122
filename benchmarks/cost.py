"""The cost model of one episode of one run on a dense model.

Each step takes these operations, about half of them in float64, and bytes of the run's own arrays.
The features are shared among runs, and come from cache.

    regress on the next values       2·S·d + 4·d²                8·S·d + 8·d²
    Q and V                          2·S·A·d + 5·S·A             12·S·A
    the policy's exact regret        2·S·A·d + 2·S·d + 4·S·A     4·S·A
    update Σ⁻¹ and the variances     2·S·A·d + 6·d² + 2·S·A      16·d² + 16·S·A

From 256 states on, the regression reads only the states that a run has reached, so its S is less.
"""

import numpy as np
from harness import timed


def operations(workload, forward):
    """`forward` says whether the policy is scored from its own actions' features only."""
    S, A, d, H = workload[:4]
    scoring = 4 * S * d if forward else 2 * S * A * d + 2 * S * d
    return H * (4 * S * A * d + 2 * S * d + 10 * d**2 + 11 * S * A + scoring)


def own_bytes(workload):
    """Return the bytes read and written in arrays that belong to the run."""
    S, A, d, H = workload[:4]
    return H * (8 * S * d + 24 * d**2 + 32 * S * A)


def machine_limits(cores):
    """Return the operations and the bytes per second that BLAS reaches on all cores.

    The first is a large float32 matrix product. The second is a matrix-vector product on a matrix
    in the second-level cache, which is the library's main operation.
    """
    square = np.ones((2048, 2048), np.float32)
    product = min(timed(np.matmul, square, square)[0] for _ in range(5))
    stack = np.broadcast_to(np.ones((64, 1024), np.float32), (5000, 64, 1024))
    streaming = min(timed(np.matmul, np.ones(64, np.float32), stack)[0] for _ in range(5))
    return 2 * len(square) ** 3 / product, cores * stack.nbytes / streaming  # one thread each
