"""The trusted core: all that a real site runs on its records, and all that decides what leaves it.

Nothing in this package imports the rest of `flower_raco`, which an import contract checks.
"""
