"""CPU operations for graphical models."""

import jax

from hdjax._backends.cpu import concordance
from hdjax._backends.cpu.products import CpuProductOperations
from hdjax._backends.reference.graphs import GraphOperations


class CpuGraphOperations(CpuProductOperations, GraphOperations):
    min_component_split_size = 1200  # below it, compiling a second solver costs more than it saves

    def count_concordance(self, X: jax.Array) -> jax.Array:
        n, p = X.shape
        # The two sides are proportional to the measured costs per entry of X.
        if n * (p + 100) <= 2500 * (p + 8):
            return concordance.count_by_popcount(X)
        return concordance.count_by_radix_tree(X)
