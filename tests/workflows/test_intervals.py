"""A small simulation-based calibration. The benchmark runs it with 200 replicates."""

import pytest
from intervals import STUDIES, uniformity


@pytest.mark.filterwarnings("ignore::emucal.EmucalWarning")
@pytest.mark.parametrize("study", STUDIES)
def test_ranks_are_uniform_and_the_controls_are_not(study):
    model, control = uniformity(study, replicates=30, seed=0)
    assert model > 0.01
    assert control < 0.01
