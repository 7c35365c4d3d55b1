import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import emucal as ec
from emucal.calibration.likelihood import MEDIAN
from emucal.sampling.laplace import covariance_root, find_mode
from emucal.stellar.cluster.depth import place
from emucal.stellar.cluster.discrepancy import TERMS
from emucal.stellar.cluster.emulated import RANK
from emucal.stellar.cluster.likelihood import ClusterLikelihood
from emucal.stellar.cluster.mixture import BINARY, MEMBER, Sheet, Stars, sum_out
from emucal.stellar.cluster.observed import prepare
from emucal.stellar.cluster.parameters import Parameters
from emucal.stellar.isochrones import Isochrones, bands_of
from emucal.stellar.photometry import read_photometry
from emucal.stellar.priors import SCATTER, mass_function

BANDS = ["U", "B", "V"]
FEH, AGE = -0.12, 9.34


def likelihood_of(table, fit, case):
    return ClusterLikelihood(prepare(read_photometry(table, bands_of(fit))), fit, case)


def plain(likelihood, **changes):
    """Absolute magnitudes of single members, all detected, with no discrepancy."""
    values = dict.fromkeys(Parameters._fields, 0.0) | {
        "log_age": AGE,
        "feh": FEH,
        "faint_limit": 50.0,
        "bright_limit": -50.0,
        "parallax_noise": 1.0,
        "scatter": np.zeros(len(likelihood.observed.levels)),
        "discrepancy": np.zeros((len(likelihood.bands), len(TERMS))),
        "emulator_error": np.zeros(likelihood.emulated.rank),
    }
    return Parameters(**values | changes)


def table_of(magnitudes, sd):
    return pd.DataFrame(magnitudes, columns=BANDS).assign(U_sd=sd, B_sd=sd, V_sd=sd)


def finely(array, places):
    """Along its first axis, between the isochrone's points."""
    below = np.floor(places).astype(int).clip(0, len(array) - 2)
    part = (places - below).reshape(-1, *[1] * (array.ndim - 1))
    return array[below] * (1 - part) + array[below + 1] * part


def shares(log_mass, places, step):
    """The share of living stars within half a step of each place."""
    born = mass_function((log_mass[1:] + log_mass[:-1]) / 2) * np.diff(log_mass)
    return born[places.astype(int)] * step / born.sum()


def test_cells_are_summed_as_full_normal_densities():
    rng = np.random.default_rng(0)
    cells = rng.normal(0, [0.1, 0.05, 0.05], (5, 8, 3, 3))
    sheet = Sheet(cells, rng.random((5, 8)), rng.random((5, 3)) / 200, rng.random(5) / 100)
    stars = Stars(
        rng.normal(0, 0.1, (6, 3)), rng.random((6, 3)) / 200, rng.random(6) / 50, -rng.random(6) * 6
    )
    seen, grey = np.arange(18).reshape(6, 3) % 4 > 0, np.array([1.0, 0.0, 1.0])
    odds = np.zeros((6, 5, 8))
    for i, j, q in np.ndindex(odds.shape):
        centre, *sides = cells[j, q].T
        covariance = np.diag(stars.noise[i] + sheet.scatter[j]) + np.transpose(sides) @ sides
        covariance += (stars.depth[i] + sheet.depth[j]) * np.outer(grey, grey)
        normal = stats.multivariate_normal(centre[seen[i]], covariance[np.ix_(seen[i], seen[i])])
        odds[i, j, q] = normal.pdf(stars.values[i, seen[i]]) * sheet.weights[j, q]
    odds *= np.exp(stars.log_odds)[:, None, None]
    total, _, _, moments = sum_out(stars, seen, sheet, grey)
    each = odds.sum(axis=(1, 2))
    assert total == pytest.approx(np.log1p(each).sum(), abs=1e-4)
    np.testing.assert_allclose(moments[:, MEMBER], each / (1 + each), atol=1e-4)
    np.testing.assert_allclose(
        moments[:, BINARY], odds[..., 1:].sum((1, 2)) / (1 + each), atol=1e-3
    )


def test_three_stars_share_the_emulators_error_as_enumeration_says(
    cluster_grid, monkeypatch, tmp_path
):
    # So coarse a grid leaves an error that matters.
    monkeypatch.setenv("EMUCAL_CACHE", str(tmp_path))
    grid = cluster_grid[["mass", "log_teff", "log_g", *BANDS]]
    fit = ec.grid_emulator(grid.isel(feh=[0, 2, 4], log_age=slice(0, None, 8)))
    isochrones, sd, step = Isochrones(fit, BANDS, rank=RANK), 0.01, 0.08
    curves, centres = isochrones(FEH, AGE), [66.3, 67.6, 69.1]
    scale = curves.scale[0]
    # The error that most changes their colours, at 3.5 sds.
    error = np.array([1, -2, 1]) @ isochrones.factor[68]
    error *= 3.5 / np.linalg.norm(error)
    truth = curves.values[0] + scale * isochrones.factor @ error
    y = finely(truth, np.array(centres))

    # Every triple of masses, with the shared error integrated out of the nine magnitudes.
    places = np.concatenate([c + step * np.arange(-32, 32) for c in centres])
    mean, factor = finely(curves.values[0], places), scale * finely(isochrones.factor, places)
    likelihood = likelihood_of(table_of(y, sd), fit, 2)
    sheet = likelihood(plain(likelihood), MEDIAN).sheet
    segment = np.searchsorted(likelihood.emulated.points, places) - 1
    own = (sheet.scatter[segment, None] + sd**2) * np.eye(3) + sheet.depth[segment, None, None]
    weights = np.log(shares(curves.log_mass[0], places, step))
    triples = np.indices((64,) * 3).reshape(3, -1).T + 64 * np.arange(3)

    def enumerated(shared):
        terms = []
        for part in np.array_split(triples, 20):
            gaps, loadings = (
                (y - mean[part]).reshape(-1, 9, 1),
                factor[part].reshape(len(part), 9, -1),
            )
            covariance = (
                loadings @ loadings.mT * np.maximum(shared, np.kron(np.eye(3), np.ones((3, 3))))
            )
            covariance += np.einsum("nsab,st->nsatb", own[part], np.eye(3)).reshape(-1, 9, 9)
            squares = (gaps.mT @ np.linalg.solve(covariance, gaps))[:, 0, 0]
            normal = -(squares + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
            terms.append(normal + weights[part].sum(axis=1))
        return logsumexp(np.concatenate(terms))

    # The model's way: masses summed out given z, then z by importance sampling.
    def density(z):
        found = likelihood(plain(likelihood, emulator_error=z), MEDIAN)
        return found.log_density + stats.norm.logpdf(z).sum(), found.gradient.emulator_error - z

    mode = find_mode(density, [error]).vector
    root = covariance_root(density, mode)
    proposal = stats.multivariate_t(mode, root @ root.T, df=20, seed=0)
    draws = proposal.rvs(1000)
    found = logsumexp([density(z)[0] for z in draws] - proposal.logpdf(draws)) - np.log(len(draws))
    exact, independent = enumerated(1), enumerated(0)
    assert found == pytest.approx(exact, abs=0.1)
    assert abs(independent - exact) > 0.5


def test_millimagnitude_errors_do_not_alias(cluster_emulator):
    rng, sd, step = np.random.default_rng(1), 0.001, 0.02
    curves = Isochrones(cluster_emulator, BANDS)(FEH, AGE)
    values, log_mass = curves.values[0], curves.log_mass[0]

    def systems(places, ratios):
        second = finely(log_mass, places) + np.log10(ratios + 1e-9)
        flux = [np.interp(second, log_mass, 10 ** (-0.4 * own), left=0) for own in values.T]
        return -2.5 * np.log10(10 ** (-0.4 * finely(values, places)) + np.stack(flux, axis=-1))

    y = systems(rng.uniform(65, 90, 80), rng.uniform(0.4, 0.9, 80) * (np.arange(80) % 2))
    y += rng.normal(0, SCATTER, y.shape)
    places, ratios = np.arange(55, 100, step), np.append(0, np.arange(0.002, 1, 0.004))
    points = systems(np.tile(places, len(ratios)), np.repeat(ratios, len(places)))
    weights = np.outer(np.where(ratios, 0.4 * 0.004, 0.6), shares(log_mass, places, step)).ravel()
    variance, exact = sd**2 + SCATTER**2, []
    for star in y:
        near = np.abs(points[:, 2] - star[2]) < 0.07
        normal = np.exp(-((points[near] - star) ** 2).sum(axis=1) / 2 / variance)
        exact.append(np.log(normal @ weights[near] / (2 * np.pi * variance) ** 1.5))
    likelihood = likelihood_of(table_of(y, sd), cluster_emulator, 1)
    at = plain(likelihood, binary_fraction=0.4, field_fraction=0.999)
    member = likelihood(at, MEDIAN).moments[:, MEMBER]
    gaps = np.log(member / (1 - member) * 999) + likelihood.observed.log_field - exact
    assert np.abs(gaps).max() < 0.25
    assert abs(gaps.mean()) < 0.05


def test_the_members_density_integrates_to_one_between_its_limits(cluster_emulator):
    rng = np.random.default_rng(2)
    v, colour = (
        part.ravel() for part in np.meshgrid(np.arange(7, 21, 0.1), np.arange(0, 2.6, 0.025))
    )
    table = pd.DataFrame({"V": v + rng.uniform(0, 0.1, len(v)), "B_V": colour})
    likelihood = likelihood_of(table, cluster_emulator, 2)
    changes = {"distance_modulus": 10.0, "av": 0.3, "faint_limit": 18.0, "faint_width": 0.3}
    changes |= {"bright_limit": 14.0, "av_spread": 0.1}
    changes |= {"dwarf_scatter": 0.1, "dwarf_spread": 0.4, "depth": 30.0, "mass_slope": -1.0}
    at = plain(
        likelihood, **changes, binary_fraction=0.4, field_fraction=0.5, scatter=np.full(2, 0.05)
    )
    member = likelihood(at, MEDIAN).moments[:, MEMBER]
    density = member / (1 - member) * np.exp(likelihood.observed.log_field)
    assert density.sum() * 0.1 * 0.025 == pytest.approx(1, abs=0.01)


# The second cluster is old and metal-poor enough to be enhanced in alpha elements.
@pytest.mark.parametrize(("log_age", "feh", "av"), [(9.35, 0.0, 0.2), (9.9, -0.5, 2.0)])
def test_the_gradient_is_that_of_the_density(cluster_emulator, cluster_grid, log_age, feh, av):
    rng = np.random.default_rng(3)
    truth = {"log_age": log_age, "feh": feh, "distance_modulus": 5.0, "av": av}
    table = ec.simulate_cluster(
        **truth, faint_limit=14, parallax_sd=0.2, grid=cluster_grid, random_seed=rng
    )
    for name in ("U", "V", "B_sd", "parallax", "parallax_sd"):
        table.loc[rng.random(len(table)) < 0.15, name] = np.nan
    likelihood = likelihood_of(table.assign(membership=rng.random(len(table))), cluster_emulator, 3)
    at = Parameters(
        *(log_age - 0.02, feh + 0.03, 5.02, av + 0.01),
        *(0.3, 0.2, 0.2, 13.5, 0.4, 8.0, 0.2, 4.0, 0.02, 0.3, 0.03, 0.1),
        rng.uniform(0.01, 0.03, len(likelihood.observed.levels)),
        rng.normal(0, 0.01, (3, len(TERMS))),
        rng.normal(0, 1, likelihood.emulated.rank),
    )
    gradient = likelihood(at, 5).gradient
    for name, value in at._asdict().items():
        way, slopes = rng.normal(size=np.shape(value)), []
        # The density jumps a little where a cell comes within reach, which can spoil one step.
        for step in (1e-4, 1e-6):
            up, down = (
                likelihood(at._replace(**{name: value + s * way}), 5) for s in (step, -step)
            )
            slopes.append((up.log_density - down.log_density) / (2 * step))
        found = np.sum(way * getattr(gradient, name))
        assert pytest.approx(found, rel=3e-3, abs=2e-3) in slopes, name
    assert likelihood(at, 5).log_density != likelihood(at, 6).log_density


def test_the_lattice_follows_the_emulator(cluster_emulator):
    likelihood = likelihood_of(table_of(np.eye(3), 0.01), cluster_emulator, 2)
    lattice, rng = likelihood.emulated.draw(MEDIAN).lattice, np.random.default_rng(4)
    feh, age = rng.uniform(-0.5, 0.5, 20), rng.uniform(8.3, 10, 20)
    found = np.array([lattice(*point)[0] for point in zip(feh, age, strict=True)])
    gaps = (found - lattice.exact(feh, age))[:, :3]
    assert np.sqrt((gaps**2).mean()) < 0.001


def test_a_parallax_places_a_star_within_the_cluster():
    parallax = np.array([[21.0, 18.5, np.nan], [0.5, 0.5, 0.5]])
    found = np.array(place(parallax, np.array([[3.5]]), 3.0, 0.1, 1.0))
    centre = 10 ** (2 - 3.5 / 5)
    true = np.linspace(10, 30, 4001)
    prior, modulus = stats.norm.pdf(true, centre, 3e-3 * centre**2), 5 * np.log10(centre / true)
    for k, measured in enumerate([21.0, 18.5]):
        joint = prior * stats.norm.pdf(measured, true + 0.1, 0.5) * (true[1] - true[0])
        mean = joint @ modulus / joint.sum()
        variance = joint @ (modulus - mean) ** 2 / joint.sum()
        assert found[:2, 0, k] == pytest.approx([np.log(joint.sum()), mean], abs=1e-3)
        assert found[2, 0, k] == pytest.approx(variance, rel=0.01)
    assert found[:, 0, 2] == pytest.approx([0, 0, (2.1715 * 3e-3 * centre) ** 2], rel=1e-3)


def test_a_star_in_many_bands_does_not_drop_out_of_reach_while_it_is_a_member():
    k, sd, gaps = 11, 0.01, np.linspace(0, 0.04, 200)
    sheet = Sheet(np.zeros((1, 8, k, 3)), np.full((1, 8), 1 / 8), np.zeros((1, k)), np.zeros(1))
    # Against a field that is ten times as wide as the errors in every band.
    log_odds = np.full(len(gaps), k / 2 * np.log(2 * np.pi * (10 * sd) ** 2))
    stars = Stars(np.outer(gaps, np.ones(k)), np.full((len(gaps), k), sd**2), 0 * gaps, log_odds)
    member = sum_out(stars, np.ones((len(gaps), k), bool), sheet, np.ones(k))[3][:, MEMBER]
    np.testing.assert_allclose(member, expit(k * (np.log(10) - (gaps / sd) ** 2 / 2)), atol=1e-4)
