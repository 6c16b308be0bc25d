"""The trusted core: the code that computes a real site's replies from its records.

It reads and encodes the records, decides which requests are answered, and fixes the content and the
time of each reply. It imports nothing else from `flower_raco`, which an import contract checks.

A serving site also relies on a little code around it: the `site` commands, which call the core in
the right order, and `transport`, which carries the replies. docs/core.md lists what each must do.
"""
