"""Standard test functions of computer experiments, for examples, tests and benchmarks.

Each takes points (n, d) on the unit cube.
"""

import numpy as np
from scipy.stats import qmc


def design(count: int, inputs: int, seed: int) -> np.ndarray:
    """A Latin hypercube on the unit cube."""
    return qmc.LatinHypercube(inputs, rng=seed).random(count)


def _box(u: np.ndarray, lower: list[float], upper: list[float]) -> np.ndarray:
    return (np.array(lower) + u * np.subtract(upper, lower)).T


def borehole(u: np.ndarray) -> np.ndarray:
    rw, r, tu, hu, tl, hl, length, kw = _box(
        u,
        [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855],
        [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045],
    )
    log = np.log(r / rw)
    return 2 * np.pi * tu * (hu - hl) / (log * (1 + 2 * length * tu / (log * rw**2 * kw) + tu / tl))


def branin(u: np.ndarray) -> np.ndarray:
    a, b = _box(u, [-5, 0], [10, 15])
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def friedman(u: np.ndarray) -> np.ndarray:
    a, b, c, d, e = u.T
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def ishigami(u: np.ndarray) -> np.ndarray:
    a, b, c = np.pi * (2 * u.T - 1)
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def otl_circuit(u: np.ndarray) -> np.ndarray:
    rb1, rb2, rf, rc1, rc2, gain = _box(
        u, [50, 25, 0.5, 1.2, 0.25, 50], [150, 70, 3, 2.5, 1.2, 300]
    )
    load = gain * (rc2 + 9)
    voltage = 12 * rb2 / (rb1 + rb2) + 0.74
    return (voltage * load + 11.35 * rf + 0.74 * rf * load / rc1) / (load + rf)


def piston(u: np.ndarray) -> np.ndarray:
    mass, area, v0, k, p0, ambient, t0 = _box(
        u, [30, 0.005, 0.002, 1000, 9e4, 290, 340], [60, 0.02, 0.01, 5000, 11e4, 296, 360]
    )
    force, gas = p0 * area + 19.62 * mass - k * v0 / area, p0 * v0 * ambient / t0
    volume = area / (2 * k) * (np.sqrt(force**2 + 4 * k * gas) - force)
    return 2 * np.pi * np.sqrt(mass / (k + area**2 * gas / volume**2))


def currin(u: np.ndarray) -> np.ndarray:
    a, b = u.T
    ratio = (2300 * a**3 + 1900 * a**2 + 2092 * a + 60) / (100 * a**3 + 500 * a**2 + 4 * a + 20)
    return (1 - np.exp(-0.5 / b)) * ratio


def forrester(u: np.ndarray) -> np.ndarray:
    return (6 * u[:, 0] - 2) ** 2 * np.sin(12 * u[:, 0] - 4)


def gramacy_lee(u: np.ndarray) -> np.ndarray:
    a, b = 6 * u.T - 2
    return a * np.exp(-(a**2) - b**2)


def step(u: np.ndarray) -> np.ndarray:
    return np.where(u[:, 0] < 0.5, -1.0, 1.0)


def piecewise(u: np.ndarray) -> np.ndarray:
    x = u[:, 0]
    waves = 1.35 * np.cos(np.where(x <= 0.33, 12, 6) * np.pi * x)
    return np.where((x > 0.33) & (x <= 0.66), 1.35, waves)


def oscillator(u: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
    """A damped cosine with three inputs, at 200 ``times`` in [0, 1] by default."""
    a, b, c = u.T[:, :, None]
    t = np.linspace(0, 1, 200) if times is None else times
    return (1 + a) * np.exp(-(1 + 3 * b) * t) * np.cos(2 * np.pi * (1.5 + 1.5 * c) * t)


# Each scalar function, with its number of inputs.
SCALAR = {
    borehole: 8,
    branin: 2,
    currin: 2,
    forrester: 1,
    friedman: 5,
    gramacy_lee: 2,
    ishigami: 3,
    otl_circuit: 6,
    piecewise: 1,
    piston: 7,
}
