"""The public table that ships with the package, for the demo."""
