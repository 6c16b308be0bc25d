"""The kinds of noise: one class for each, listed in `registry`.

Importing dp-accounting or SciPy takes seconds, so a method that needs one imports it when called.
"""
