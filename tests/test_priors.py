import pymc as pm
import pytest
from pytensor.compile import Mode

from emucal.errors import InputError
from emucal.priors import FAMILIES, Prior, as_prior

VALUES = {"lower": 0.1, "c": 0.4, "upper": 2.0, "mu": 0.3, "alpha": 2.5, "nu": 4.0}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"Fixed"}))
def test_a_pymc_distribution_and_its_text_store_the_same(family):
    given = {name: VALUES.get(name, 1.75) for name in FAMILIES[family].replace("+", "").split()}
    distribution = getattr(pm, family).dist(**given)
    stored = Prior(**as_prior(distribution).model_dump())
    assert stored.family == family
    assert stored.parameters == pytest.approx(given)
    text = f"{family.lower()}({', '.join(map(str, given.values()))})"
    assert as_prior(text).parameters == given


def test_any_other_distribution_works_until_it_is_stored():
    prior = as_prior(pm.Weibull.dist(2, 3))
    with pm.Model():
        density = pm.logp(prior.variable("a"), 3.0).eval(mode=Mode("py", None))
        assert density == pytest.approx(-1.405465)
        with pytest.raises(InputError, match="could not be stored"):
            Prior(**prior.model_dump()).variable("b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Normal(0.5)", "takes mu, sigma"),
        ("Normal(0, -1)", "positive sigma"),
        ("Normal(0, 1, mu=2)", "takes mu, sigma"),
        ("Uniform(2, 1)", "in order"),
        ("Gauss(0, 1)", "no prior family"),
        ("Normal(0, 1", "cannot read"),
        ("Normal(len('ab'), 1)", "cannot read"),
    ],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        as_prior(text)
