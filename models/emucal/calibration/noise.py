"""The noise families. Each is one function from the system's mean to a PyMC distribution.

An argument called ``sd`` gets each observation's noise sd, given or inferred. Any other argument
is a parameter of the calibration, and its default value is its default prior.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from emucal.emulators.emulator import Emulator
from emucal.errors import InputError

type Family = Callable[..., Any]

# A count's mean is bent away from zero within about this distance of it.
LEAST_RATE = 1e-3


def _pymc() -> Any:
    """Imported late, so that bad input is refused without the seconds that this takes."""
    import pymc

    return pymc


def _positive(mean: Any) -> Any:
    """The emulator's error can take a small mean below zero, where no count has one."""
    return (mean + (mean**2 + LEAST_RATE**2) ** 0.5) / 2 + 1e-12


def normal(mean: Any, sd: Any) -> Any:
    return _pymc().Normal.dist(mean, sd)


def student_t(mean: Any, sd: Any, noise_nu: Any = 4) -> Any:
    """Heavy tails, which let the fit pass outliers by."""
    return _pymc().StudentT.dist(noise_nu, mu=mean, sigma=sd)


def proportional(mean: Any, noise_fraction: Any = "HalfNormal(0.5)") -> Any:
    """Normal, with an sd that is a fraction of the mean."""
    return _pymc().Normal.dist(mean, noise_fraction * abs(mean))


def poisson(mean: Any) -> Any:
    return _pymc().Poisson.dist(_positive(mean))


def negative_binomial(mean: Any, dispersion: Any = "LogNormal(2.302585, 1)") -> Any:
    """Counts with the variance ``mean + mean^2 / dispersion``."""
    return _pymc().NegativeBinomial.dist(mu=_positive(mean), alpha=dispersion)


FAMILIES: dict[str, Family] = {
    family.__name__: family
    for family in (normal, student_t, proportional, poisson, negative_binomial)
}
COUNTS = (poisson, negative_binomial)


def family_of(given: str | Family) -> Family:
    if callable(given):
        return given
    name = str(given).strip().lower().replace("-", "_").replace(" ", "_")
    if name not in FAMILIES:
        raise InputError(f"no noise family {given!r}; expected one of {', '.join(FAMILIES)}")
    return FAMILIES[name]


def name_of(family: Family) -> str:
    """What a result records. A user's own function is known by its name alone."""
    name = getattr(family, "__name__", "function")
    return name if family in FAMILIES.values() else f"own {name}"


def takes_sd(family: Family) -> bool:
    return "sd" in inspect.signature(family).parameters


def default_priors(family: Family) -> dict[str, Any]:
    """The family's own parameters, each with its prior."""
    _, *arguments = inspect.signature(family).parameters.values()
    priors = {argument.name: argument.default for argument in arguments if argument.name != "sd"}
    for name, prior in priors.items():
        if prior is inspect.Parameter.empty:
            raise InputError(f"the noise's argument {name} needs a prior as its default value")
    return priors


def check_realisation(emulator: Emulator, realisation: bool) -> None:
    if realisation and not emulator.noisy:
        raise InputError("only a stochastic simulator has realisations; emulate it with noisy=True")


def check_values(family: Family, value: np.ndarray, row: np.ndarray) -> None:
    """Refuse observed values that the family cannot give."""
    wrong, wanted = np.zeros(len(value), dtype=bool), ""
    if family in COUNTS:
        wrong, wanted = (value < 0) | (value != np.round(value)), "whole numbers from zero"
    elif family is proportional:
        wrong, wanted = value == 0, "values other than zero"
    if wrong.any():
        first = wrong.argmax()
        raise InputError(
            f"{name_of(family)} noise needs {wanted}, but row {row[first] + 1} of the observations "
            f"has {value[first]:.12g}"
        )
