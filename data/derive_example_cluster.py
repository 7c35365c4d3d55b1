"""Write example_cluster.csv: 150 synthetic stars, a fifth of them from the field.

The truth is log_age 9.3, feh -0.25, distance_modulus 10.2 and av 0.3.
"""

from pathlib import Path

import emucal as ec
from emucal.tables.export import write_table

if __name__ == "__main__":
    stars = ec.simulate_cluster(
        log_age=9.3, feh=-0.25, distance_modulus=10.2, av=0.3, faint_limit=16.5, random_seed=1
    )
    write_table(stars.round(3), Path(__file__).with_name("example_cluster.csv"))
