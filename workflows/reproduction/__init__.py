"""The parts of ``reproduce.py``. Each draws its figures and returns what the page quotes."""
