"""For each loss, responses whose expected loss is least at the given linear predictor."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hdjax import losses
from hdjax._core.failure import Checks, build_checks, replace_invalid_inputs
from hdjax._numerics.arithmetic import safe_sqrt
from hdjax.simulate._random import Stream, derive_key, draw_normal, draw_uniform

# jax.random.poisson computes in float32, and its rejection test loses accuracy above this mean.
_MAX_EXACT_POISSON_MEAN = 1e4


class ResponseModel(NamedTuple):
    draw: Callable[[Stream, jax.Array, jax.Array], jax.Array]  # of a stream, eta and one scalar
    options: tuple[str, ...]  # those of simulate.regression that apply
    coef_ndims: tuple[int, ...] = (1,)


def compute_noise(
    mean_square: jax.Array, snr: jax.Array, checks: Checks
) -> tuple[jax.Array, Checks]:
    """Return the noise level at which a signal of ``mean_square`` has the ratio ``snr``."""
    checks &= build_checks(
        {
            "snr must be positive": snr > 0,
            "the signal is zero, so snr cannot set the noise; pass noise instead": mean_square > 0,
        }
    )
    return safe_sqrt(mean_square / replace_invalid_inputs(checks.ok, snr, 1)), checks


def _draw_gaussian(stream: Stream, eta: jax.Array, noise: jax.Array) -> jax.Array:
    return eta + noise * draw_normal(stream, eta.shape, eta.dtype)


def _draw_student(stream: Stream, eta: jax.Array, noise: jax.Array) -> jax.Array:
    """Add Student's t with 3 degrees of freedom, scaled to the standard deviation ``noise``."""
    z = draw_normal(stream, (*eta.shape, 4), eta.dtype)
    return eta + noise * z[..., 0] / jnp.linalg.norm(z[..., 1:], axis=-1)


def _draw_bernoulli(stream: Stream, eta: jax.Array, _: jax.Array) -> jax.Array:
    return (draw_uniform(stream, eta.shape).astype(eta.dtype) < jax.nn.sigmoid(eta)).astype(
        eta.dtype
    )


def _draw_categorical(stream: Stream, eta: jax.Array, _: jax.Array) -> jax.Array:
    uniform = draw_uniform(stream, (len(eta), 1)).astype(eta.dtype)
    return (uniform >= jax.nn.softmax(eta).cumsum(1)[:, :-1]).sum(1, dtype=eta.dtype)


def _draw_poisson(stream: Stream, eta: jax.Array, _: jax.Array) -> jax.Array:
    mean = jnp.exp(lax.stop_gradient(eta))
    is_small = mean < _MAX_EXACT_POISSON_MEAN
    counts = jax.random.poisson(derive_key(stream, mean), jnp.where(is_small, mean, 0))
    z = draw_normal(stream, eta.shape, eta.dtype)
    cornish_fisher = jnp.round(mean + jnp.sqrt(mean) * z + (z**2 - 1) / 6)
    return jnp.where(is_small, counts.astype(eta.dtype), cornish_fisher)


def _draw_gamma(stream: Stream, eta: jax.Array, noise: jax.Array) -> jax.Array:
    is_noisy = noise > jnp.finfo(eta.dtype).eps
    shape = jnp.where(is_noisy, noise, 1) ** -2
    ratio = jax.random.gamma(derive_key(stream, shape), shape, eta.shape, eta.dtype) / shape
    return jnp.maximum(jnp.exp(eta) * jnp.where(is_noisy, ratio, 1), jnp.finfo(eta.dtype).tiny)


def _draw_survival(stream: Stream, eta: jax.Array, censoring_rate: jax.Array) -> jax.Array:
    """Draw the first of two exponential times, and then whether it is the event."""
    first, second = draw_uniform(stream, (len(eta), 2)).astype(eta.dtype).T
    hazard = jnp.exp(eta)
    total = hazard + censoring_rate
    time = (2.0**-25 - jnp.log1p(-first)) / total
    return jnp.stack([time, (second * total < hazard).astype(eta.dtype)], 1)


_ADDITIVE_OPTIONS = ("intercept", "noise", "snr")
RESPONSE_MODELS: dict[type, ResponseModel] = {
    losses.Squared: ResponseModel(_draw_gaussian, _ADDITIVE_OPTIONS, (1, 2)),
    losses.Huber: ResponseModel(_draw_student, _ADDITIVE_OPTIONS, (1, 2)),
    losses.Logistic: ResponseModel(_draw_bernoulli, ("intercept",)),
    losses.Multinomial: ResponseModel(_draw_categorical, ("intercept",), (2,)),
    losses.Poisson: ResponseModel(_draw_poisson, ("intercept",)),
    losses.Gamma: ResponseModel(_draw_gamma, ("intercept", "noise")),
    losses.Cox: ResponseModel(_draw_survival, ("censoring_rate",)),
}
