"""What changes when there are many runs."""

import numpy as np

from emucal.emulators.plan import FIT_RUNS, Approximation, Form, Values
from emucal.errors import InputError
from emucal.gp.blocked import ANCHORS

# Beyond this many runs the GP is approximated, by default with at most so many neighbours.
EXACT_RUNS, NEIGHBOURS, FEWEST_NEIGHBOURS = 5000, 300, 20
# The numbers that one draw's GPs hold: what the default aims below (1 GB), and the limit (4 GB).
USUAL_SIZE, MAX_SIZE = 1.2e8, 5e8


def approximate(form: Form, values: Values, asked: int | None, runs: int, processes: int) -> Form:
    """``form``, approximated if the user ``asked`` for neighbours or the runs need it."""
    if asked is None and runs <= EXACT_RUNS:
        return form
    each = (ANCHORS + 1) * runs * processes
    neighbours = asked or int(np.clip(USUAL_SIZE / each, FEWEST_NEIGHBOURS, NEIGHBOURS))
    exact = neighbours >= runs
    if (runs**2 * processes if exact else each * neighbours) > MAX_SIZE:
        raise InputError(
            f"{processes} GPs on {runs} runs with {neighbours} neighbours would need over 4 GB; "
            "use fewer neighbours, or PCA weights that share one GP"
        )
    beta = tuple(values["beta"].tolist())
    return form.but(
        approximation=None if exact else Approximation(neighbours=neighbours, beta=beta)
    )


def rescale(form: Form, values: Values, u: np.ndarray, weights: np.ndarray) -> Form:
    """``form``, with variances that match the leave-one-out errors of all its runs.

    A variance learned from some runs need not suit the much shorter distances between all.
    """
    if len(u) <= FIT_RUNS or "precision" in form.priors:
        return form
    gp = form.condition(values, u, weights)
    if weights.shape[1] > 1:
        # A draw already takes these errors' size, relative to this estimate of the variance.
        variance = gp.terms.quadratic / gp.terms.dof / form.functions(weights)
    else:
        errors, relative = gp.leave_one_out()
        variance = (errors[:, 0] ** 2 / relative).mean()
    return form.but(widen=float(variance * values["precision"]))
