"""Student's t distribution, for any degrees of freedom from 1 up, whole or not."""

import math
from functools import lru_cache
from statistics import NormalDist

TOLERANCE = 1e-13
MAX_STEPS = 1000


def tail(t: float, degrees: float) -> float:
    """Return the chance of a value above `t`."""
    if t < 0:
        return 1 - tail(-t, degrees)
    if t * t in (0, math.inf):
        return 0.5 if t < 1 else 0.0
    a, b = degrees / 2, 0.5
    x, y = degrees / (degrees + t * t), t * t / (degrees + t * t)
    # Half of the incomplete beta function I_x(a, b), taken from the side where it converges fast.
    front = math.exp(-a * math.log1p(t * t / degrees) - _log_beta(a, b)) * math.sqrt(y)
    if x < (a + 1) / (a + b + 2):
        return front * _continued_fraction(a, b, x) / a / 2
    return (1 - front * _continued_fraction(b, a, y) / b) / 2


@lru_cache(maxsize=1024)
def critical_value(alpha: float, degrees: float) -> float:
    """Return the `t` whose upper tail has probability `alpha`."""
    if alpha > 0.5:
        return -critical_value(1 - alpha, degrees)
    # The tail is convex, and fatter than the normal one, so Newton's steps never overshoot.
    t = -NormalDist().inv_cdf(alpha)
    for _ in range(MAX_STEPS):
        step = (tail(t, degrees) - alpha) / _density(t, degrees)
        t += step
        if step <= TOLERANCE * t:
            break
    return t


def _density(t: float, degrees: float) -> float:
    log_shape = -(degrees + 1) / 2 * math.log1p(t * t / degrees)
    return math.exp(log_shape - _log_beta(degrees / 2, 0.5)) / math.sqrt(degrees)


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def _continued_fraction(a: float, b: float, x: float) -> float:
    """Evaluate the incomplete beta function's continued fraction by Lentz's method."""
    value, upper, lower = 1.0, 1.0, 0.0
    for n in range(1, MAX_STEPS):
        m = n // 2
        d = x * (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) / ((a + n - 1) * (a + n))
        upper, lower = 1 + d / upper, 1 / (1 + d * lower)
        value *= upper * lower
        if abs(upper * lower - 1) < TOLERANCE:
            break
    return 1 / value
