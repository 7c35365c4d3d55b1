"""One star as a PyMC model: the posterior that :func:`fit_stars` integrates."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from emucal.emulators.fit import seed_of
from emucal.errors import InputError
from emucal.findings import Finding, warn_of
from emucal.sampling.batched import Batched, RowWise
from emucal.sampling.convergence import judge_chains
from emucal.sampling.guide import Guide, explore
from emucal.stellar.distance import parallax_of
from emucal.stellar.field.fit import FLAGS, Job
from emucal.stellar.field.posterior import fitting
from emucal.stellar.field.setting import ModelStars, mean_extinction
from emucal.stellar.priors import PARAMETERS
from emucal.storage import new_result
from emucal.tables.sources import Source

PARTICLES = 1500


class OneStar:
    """The likelihood of rows (n, 5) of ``PARAMETERS`` and ``stage``, times their density.

    That density is the mass function's and the populations'.
    """

    def __init__(self, photometry: Source, row: int, options: dict[str, Any]) -> None:
        options = {"progressbar": False, **options}
        job = Job(photometry, **options)
        for chunk in job.chunks:
            if 0 <= (place := row - chunk.first_row) < len(chunk.problem):
                break
        else:
            raise InputError(f"the table has no row {row} (from 0)")
        if chunk.problem[place]:
            raise InputError(chunk.problem[place])
        self.setting, self.measured = job.setting, chunk.measured.take(np.array([place]))
        self.last = len(job.setting.fixed) - 1

    def stars(self, rows: np.ndarray) -> ModelStars:
        log_age, feh, _, _, stage = rows.T
        left, found = stage.astype(int).clip(0, self.last - 1), []
        for part in np.array_split(np.arange(len(rows)), len(rows) // 500 + 1):
            pairs = left[part, None] + np.arange(2)
            low, high = self.setting.nodes(feh[part], log_age[part], pairs).swapaxes(0, 1)
            found.append(low + (stage - left)[part, None] * (high - low))
        return ModelStars.of(np.vstack(found).T)

    def terms(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chi-square, and the log of the factors that do not depend on the residuals."""
        setting, measured, stars = self.setting, self.measured, self.stars(rows)
        stage = np.rint(rows[:, 4]).astype(int).clip(0, self.last)
        parts = setting.emulated[stage].T, setting.fixed[stage].T, setting.scattered[..., None]
        covariance = stars.covariance(*parts).T + np.diag(measured.variances[:, 0])
        seen = stars.expected + setting.dust(rows[:, 3], stars.log_teff)
        residual = (measured.values - seen).T - np.outer(rows[:, 2], setting.grey)
        misfit = (residual * np.linalg.solve(covariance, residual[..., None])[..., 0]).sum(axis=1)
        misfit += ((parallax_of(rows[:, 2]) - measured.parallax) / measured.parallax_sd) ** 2
        return misfit, np.log(stars.density) - np.linalg.slogdet(covariance)[1] / 2

    def __call__(self, rows: np.ndarray, _: int) -> np.ndarray:
        allowed = np.isfinite(rows).all(axis=1) & (rows[:, 3] >= 0)
        for name, (low, high) in self.setting.bounds.items():
            values = rows[:, PARAMETERS.index(name)]
            allowed &= (low <= values) & (values <= high)
        found = np.full(len(rows), -np.inf)
        if allowed.any():
            misfit, rest = self.terms(rows[allowed])
            found[allowed] = rest - misfit / 2
        return found

    def model(self) -> pm.Model:
        with pm.Model(check_bounds=False) as model:
            known = {name: prior.variable(name) for name, prior in self.setting.priors.items()}
            if "av" not in known:
                usual = mean_extinction(known["distance_modulus"], pt)
                known["av"] = pm.Deterministic("av", pm.Exponential("dust", 1) * usual)
            stage = pm.Uniform("stage", 0, self.last)
            unknowns = pt.stack([*(known[name] for name in PARAMETERS), stage])
            likelihood = RowWise(self, np.full(5, 1e-6))
            pm.Potential("star", likelihood(unknowns, pm.Data("unused", np.array(0))))
        return model


def star_model(photometry: Source, row: int = 0, **options: Any) -> pm.Model:
    """The model of one row of a table, with the options of :func:`fit_stars`.

    ``stage`` is the place along the isochrone. The posterior often has several modes, which
    :func:`sample_star` weighs and NUTS does not.
    """
    return OneStar(photometry, row, options).model()


def sample_star(
    photometry: Source,
    row: int = 0,
    *,
    draws: int = 1000,
    chains: int = 4,
    random_seed: int | None = None,
    **options: Any,
) -> xr.DataTree:
    """Sample :func:`star_model`, for the joint ``posterior`` of one star."""
    if draws < 10 or chains < 1:
        raise InputError(f"expected at least 10 draws and 1 chain, got {draws} and {chains}")
    star, seed = OneStar(photometry, row, options), seed_of(random_seed)
    rng = np.random.default_rng(seed)
    model = Batched(star.model(), rng)
    particles, agreed = explore(model, 0, PARTICLES, rng, lambda: None)
    guide = Guide.fit(model, particles, rng)
    x = np.vstack([guide.sample(0, draws, rng)[0].x for _ in range(chains)])
    found = dict(zip(model.names, model.constrain(x).T, strict=True))
    for name, prior in star.setting.priors.items():
        if prior.family == "Fixed":
            found[name] = np.full(len(x), prior.parameters["value"])
    if "dust" in found:
        found["av"] = found.pop("dust") * mean_extinction(found["distance_modulus"])
    rows = np.column_stack([found[name] for name in (*PARAMETERS, "stage")])
    stars, normals = star.stars(rows), rng.standard_normal((2, 1, len(x)))
    surface = np.array([[stars.log_teff], [stars.log_g]])
    log_teff, log_g = star.setting.surface.draw(surface, star.measured, normals)
    found |= {"mass": 10**stars.log_mass, "teff": 10**log_teff, "log_g": log_g}
    found = {name: values.reshape(chains, draws) for name, values in found.items()}
    findings = [judge_chains({name: found[name] for name in ("stage", "mass")}, label="The star")]
    if not agreed:
        text = "The star did not converge: independent searches found different posteriors."
        findings = [Finding("converged", text, "Use fit_stars, or narrower priors.")]
    if not fitting(np.median(star.terms(rows)[0]), star.measured).all():
        findings.append(
            Finding("fit", f"{FLAGS['no_fit'].capitalize()}.", "Do not use the result.")
        )
    warn_of(findings)
    posterior = xr.Dataset(
        {name: (("chain", "draw"), values) for name, values in found.items()},
        {"chain": np.arange(chains), "draw": np.arange(draws)},
    )
    priors = {name: prior.model_dump() for name, prior in star.setting.priors.items()}
    return new_result("star", {"posterior": posterior}, priors=priors, seed=seed, findings=findings)
