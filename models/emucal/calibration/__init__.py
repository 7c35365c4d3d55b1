"""Step B: the posterior of a simulator's inputs, given observations and a cut Step A."""
