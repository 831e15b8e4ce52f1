"""The second moments of a simulated design, without a ``(p, p)`` matrix."""

import dataclasses

import jax
import jax.numpy as jnp

from hdjax._backends import matmul
from hdjax.simulate._correlation import compute_quadratic_form


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Population:
    """The distribution of a row ``x`` of a design.

    Attributes:
        kind: The name of the design. Static.
        rho: The correlation of ``"ar1"`` and ``"equicorrelated"``, and otherwise None.
        rows: For a design that is not Gaussian, the equally likely rows, and otherwise None.
    """

    kind: str = dataclasses.field(metadata={"static": True})
    rho: jax.Array | None
    rows: jax.Array | None

    def compute_mean_square(self, coef: jax.Array, intercept: jax.Array) -> jax.Array:
        """Return the expectation of ``sum((x @ coef + intercept)**2)``."""
        if self.rows is not None:
            eta = matmul(self.rows, coef)
            return ((eta + jnp.broadcast_to(intercept, eta.shape)) ** 2).sum() / len(eta)
        return compute_quadratic_form(coef.T, self.kind, self.rho) + (intercept**2).sum()
