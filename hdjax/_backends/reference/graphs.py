"""Operations for graphical models."""

import math

import jax

from hdjax._backends.reference import concordance
from hdjax._backends.reference.products import ProductOperations

_MAX_ALL_PAIRS_ROWS = 4096  # the number of pairs of rows is then exact in float32


class GraphOperations(ProductOperations):
    # The number of variables from which the graphical lasso solves connected components separately.
    # A batched conditional evaluates both branches, so by default it never does.
    min_component_split_size: float = math.inf

    def count_concordance(self, X: jax.Array) -> jax.Array:
        """Return the concordant minus the discordant pairs of rows, for each pair of columns.

        ``X`` must be finite.
        """
        if len(X) <= _MAX_ALL_PAIRS_ROWS:
            return concordance.count_by_products(X, self.matmul)
        return concordance.count_by_sorting(X)
