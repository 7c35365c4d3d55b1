"""The age, metallicity, distance and extinction of a star cluster, from its photometry."""
