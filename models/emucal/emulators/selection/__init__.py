"""Choose the members of the average: candidates, one score and one variance scale."""
