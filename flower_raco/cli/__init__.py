"""The `flower-raco` command line.

Each module holds a group of related commands, and `main` joins them. A command's docstring is its
help text, in Markdown. Commands import heavy libraries only when they run, so `--help` is quick.
"""
