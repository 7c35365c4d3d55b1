"""Priors that can be stored: a PyMC distribution's family and parameters."""

from __future__ import annotations

import ast
import math
import sys
from numbers import Real
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from emucal.errors import InputError
from emucal.spec import Spec

# Parameter names as PyMC has them. A "+" marks one that must be positive.
FAMILIES = {
    "Beta": "alpha+ beta+",
    "Cauchy": "alpha beta+",
    "Exponential": "lam+",
    "Gamma": "alpha+ beta+",
    "HalfCauchy": "beta+",
    "HalfNormal": "sigma+",
    "InverseGamma": "alpha+ beta+",
    "Laplace": "mu b+",
    "LogNormal": "mu sigma+",
    "Logistic": "mu s+",
    "Normal": "mu sigma+",
    "StudentT": "nu+ mu sigma+",
    "Triangular": "lower c upper",
    "TruncatedNormal": "mu sigma+ lower upper",
    "Uniform": "lower upper",
    "Fixed": "value",
}
OPTIONAL = {"TruncatedNormal": {"lower", "upper"}}


class Prior(Spec):
    """One scalar prior. Make it with :func:`as_prior`.

    A distribution outside ``FAMILIES`` is held in ``live``, which is not stored.
    """

    family: str
    parameters: dict[str, float] = {}  # noqa: RUF012 (pydantic copies defaults)
    live: Any = Field(default=None, exclude=True, repr=False)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value:.12g}" for name, value in self.parameters.items())
        return f"{self.family}({values or '...'})"

    @property
    def storable(self) -> bool:
        return bool(self.parameters)

    def variable(self, name: str, *, shape: tuple[Any, ...] = (), dims: Any = None) -> Any:
        """Declare the variable ``name`` in the current PyMC model."""
        import pymc as pm
        import pytensor.tensor as pt
        from pymc.distributions.shape_utils import change_dist_size

        if self.family == "Fixed":
            return pm.Deterministic(name, pt.full(shape, self.parameters["value"]), dims=dims)
        if self.storable:
            return getattr(pm, self.family)(name, **self.parameters, shape=shape, dims=dims)
        if self.live is None:
            raise InputError(
                f"the {self.family} prior on {name} could not be stored; give the model again"
            )
        return pm.modelcontext(None).register_rv(
            change_dist_size(self.live, shape), name, dims=dims
        )


def as_prior(given: Any) -> Prior:
    """Read ``pm.Normal.dist(0.5, 0.3)``, the text ``"Normal(0.5, 0.3)"`` or a fixed number."""
    if isinstance(given, Prior):
        return given
    if isinstance(given, dict):
        stored = Prior(**given)
        if stored.storable and stored.family not in FAMILIES:
            raise InputError(f"no prior family {stored.family!r}")
        return _checked(stored.family, [], stored.parameters) if stored.storable else stored
    if isinstance(given, Real):
        return _checked("Fixed", [float(given)], {})
    if isinstance(given, str):
        return _parse(given)
    if "pymc" in sys.modules and getattr(given, "owner", None) is not None:
        return _from_pymc(given)
    raise InputError(
        "a prior is a PyMC distribution such as pm.Normal.dist(0, 1), text such as "
        f"'Normal(0, 1)', or a number; got {type(given).__name__}"
    )


PriorLike = Annotated[Prior, BeforeValidator(as_prior)]


def _parse(text: str) -> Prior:
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call):
            family, values, named = "Fixed", [float(ast.literal_eval(call))], {}
        else:
            family = ast.unparse(call.func).removeprefix("pm.").removesuffix(".dist")
            values = [float(ast.literal_eval(value)) for value in call.args]
            named = {str(key.arg): float(ast.literal_eval(key.value)) for key in call.keywords}
    except (SyntaxError, ValueError, TypeError, OverflowError):
        raise InputError(
            f"cannot read the prior {text!r}; expected the form Normal(0.5, 0.3), or a number"
        ) from None
    spellings = {name.lower(): name for name in FAMILIES}
    if family.lower() not in spellings:
        raise InputError(f"no prior family {family!r}; expected one of {', '.join(FAMILIES)}")
    return _checked(spellings[family.lower()], values, named)


def _checked(family: str, values: list[float], named: dict[str, float]) -> Prior:
    marked = FAMILIES[family].split()
    names = [name.rstrip("+") for name in marked]
    given = dict(zip(names, values, strict=False)) | named
    required = set(names) - OPTIONAL.get(family, set())
    if len(given) != len(values) + len(named) or not required <= set(given) <= set(names):
        raise InputError(f"a {family} prior takes {', '.join(names)}")
    for name, value in given.items():
        if not math.isfinite(value) or (f"{name}+" in marked and value <= 0):
            kind = "positive" if f"{name}+" in marked else "finite"
            raise InputError(f"a {family} prior needs a {kind} {name}, got {value:g}")
    lower, upper = given.get("lower", -math.inf), given.get("upper", math.inf)
    if lower >= upper or not lower <= given.get("c", lower) <= upper:
        raise InputError(f"a {family} prior needs its bounds in order, got {given}")
    return Prior(family=family, parameters=given)


def _from_pymc(distribution: Any) -> Prior:
    from pytensor.compile import Mode

    node = distribution.owner
    if not hasattr(node.op, "dist_params") or distribution.ndim or "int" in distribution.dtype:
        raise InputError("a prior must be one continuous scalar distribution, made by .dist()")
    family = type(node.op).__name__.removesuffix("RV").replace("InvGamma", "InverseGamma")
    if family not in FAMILIES:
        return Prior(family=family, live=distribution)
    plain = Mode("py", None)
    values = [float(value.eval(mode=plain)) for value in node.op.dist_params(node)]
    # PyTensor holds a scale where PyMC takes a rate, and a location that PyMC leaves at zero.
    if family in ("Gamma", "Exponential"):
        values[-1] = 1 / values[-1]
    names = FAMILIES[family].replace("+", "").split()
    named = dict(zip(names, values[-len(names) :], strict=True))
    return _checked(family, [], {k: v for k, v in named.items() if not math.isinf(v)})
