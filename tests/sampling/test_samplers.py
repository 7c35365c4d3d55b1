"""Every sampler against targets with known answers, and a control that must fail."""

import gc
import weakref

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.optimize import approx_fprime

from emucal.sampling.batched import Batched, RowWise
from emucal.sampling.convergence import judge_chains
from emucal.sampling.coordinates import Coordinates
from emucal.sampling.density import Compiled, Density
from emucal.sampling.guide import Guide, explore
from emucal.sampling.laplace import covariance_root, find_mode
from emucal.sampling.mixture import fit_normals
from emucal.sampling.nuts import sample_nuts

TRUTH = stats.multivariate_normal([0.3, -0.5], [[0.01, 0.018], [0.018, 0.04]])


def batched(log_likelihood, rng):
    with pm.Model() as model:
        unknowns = pt.stack([pm.Uniform("a", -5, 5), pm.Uniform("b", -5, 5)])
        data = pm.Data("data", np.array(0))
        pm.Potential("all", RowWise(lambda x, _: log_likelihood(x), np.ones(2))(unknowns, data))
    return Batched(model, rng)


def searched(log_likelihood, rng):
    model = batched(log_likelihood, rng)
    particles, agreed = explore(model, 0, 1000, rng, lambda: None)
    assert agreed
    found = Guide.fit(model, particles, rng).sample(0, 4000, rng)[0]
    return model.constrain(found.x), found.log_evidence


def from_a_poor_guide(rng):
    model = batched(TRUTH.logpdf, rng)
    found, quick = Guide.fit(model, model.draw_prior(500, rng), rng).sample(0, 4000, rng)
    assert not quick
    return model.constrain(found.x)


def gradient_based(rng, nuts):
    with pm.Model() as model:
        x = pm.Flat("x", shape=2)
        pm.Potential("all", -(x - TRUTH.mean) @ np.linalg.inv(TRUTH.cov) @ (x - TRUTH.mean) / 2)
    density = Density(Compiled(model), {}, {"x": np.zeros(2)})
    mode = find_mode(density, [np.zeros(2)]).vector
    root = covariance_root(density, mode)
    if not nuts:
        return mode + rng.standard_normal((4000, 2)) @ root.T
    return by_nuts(density, Coordinates.around(density, mode, root, np.ones(2, bool)), rng)


def by_nuts(density, coordinates, rng):
    options = {"draws": 1000, "tune": 150, "chains": 4, "target_accept": 0.8}
    return np.vstack(sample_nuts(density, coordinates, **options, rng=rng, advance=lambda: None)[0])


def matches(draws):
    white = np.linalg.solve(np.linalg.cholesky(TRUTH.cov), (draws - TRUTH.mean).T)
    return (
        np.abs(white.mean(axis=1)).max() < 0.08 and np.abs(np.cov(white) - np.eye(2)).max() < 0.12
    )


SAMPLERS = {
    "importance": lambda rng: searched(TRUTH.logpdf, rng)[0],
    "tempering": from_a_poor_guide,
    "nuts": lambda rng: gradient_based(rng, True),
    "laplace": lambda rng: gradient_based(rng, False),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_samples_a_correlated_normal(name):
    assert matches(SAMPLERS[name](np.random.default_rng(0)))


def log_gamma(x):
    return (0.5 * x - np.exp(x)).sum(), 0.5 - np.exp(x)


def test_nuts_samples_a_long_tail_in_stretched_coordinates():
    mode = np.full(2, np.log(0.5))
    coordinates = Coordinates.around(
        log_gamma, mode, covariance_root(log_gamma, mode), np.ones(2, bool)
    )
    assert (coordinates.lean < -0.3).all()
    shares = stats.loggamma(0.5).cdf(by_nuts(log_gamma, coordinates, np.random.default_rng(0)))
    levels = np.array([0.05, 0.5, 0.95])
    assert np.quantile(shares, levels) == pytest.approx(levels, abs=0.02)


def test_stretched_coordinates_carry_their_jacobian_and_gradient():
    rng = np.random.default_rng(0)
    coordinates = Coordinates(
        rng.normal(size=3), rng.normal(size=(3, 3)), rng.uniform(-0.9, 0.9, 3)
    )
    r = rng.normal(size=3)
    value, gradient = coordinates.pull_back(log_gamma, r)
    volume = np.linalg.det(approx_fprime(r, coordinates.restore)) / np.linalg.det(coordinates.axes)
    assert value == pytest.approx(log_gamma(coordinates.restore(r))[0] + np.log(volume), abs=1e-5)
    slopes = approx_fprime(r, lambda at: coordinates.pull_back(log_gamma, at)[0])
    assert gradient == pytest.approx(slopes, abs=1e-4)


def test_the_control_fails():
    assert not matches(searched(lambda x: 1.3 * TRUTH.logpdf(x), np.random.default_rng(0))[0])


@pytest.mark.parametrize("seed", range(3))
def test_two_narrow_modes_are_found_and_weighted(seed):
    def modes(x):
        wide = np.log(0.75) + stats.norm.logpdf(x, [-3, 2], 0.04).sum(axis=1)
        return np.logaddexp(wide, np.log(0.25) + stats.norm.logpdf(x, [4, -1], 0.01).sum(axis=1))

    draws, log_evidence = searched(modes, np.random.default_rng(seed))
    assert (draws[:, 0] > 0).mean() == pytest.approx(0.25, abs=0.03)
    assert log_evidence == pytest.approx(-np.log(100), abs=0.05)


def test_chains_are_judged():
    good = np.random.default_rng(0).standard_normal((4, 500))
    assert judge_chains({"a": good}, label="It").ok
    assert "never moved" in judge_chains({"a": good * [[1], [1], [0], [1]]}, label="It").text
    assert not judge_chains({"a": good + np.c_[[0, 0, 0, 2]]}, label="It").ok
    assert not judge_chains({"a": good}, label="It", diverging=good > 1).ok


@pytest.mark.parametrize("distinct", [1, 3, 30])
def test_a_proposal_fits_repeats_of_few_points(distinct):
    rng = np.random.default_rng(0)
    x = np.repeat(rng.standard_normal((distinct, 11)), 120 // distinct, axis=0)
    drawn = fit_normals(x, rng).draw(100, rng)
    assert np.linalg.matrix_rank(drawn - drawn.mean(axis=0), tol=1e-14) == 11


def test_a_dropped_model_frees_its_likelihood():
    def log_likelihood(x):
        return -(x**2).sum(axis=1)

    model, alive = batched(log_likelihood, np.random.default_rng(0)), weakref.ref(log_likelihood)
    del log_likelihood
    gc.collect()
    assert np.isfinite(model.densities(np.zeros((1, 2)), 0)).all()
    del model
    gc.collect()
    assert alive() is None
