"""The experiments behind the figures in the docs. They use only the public API."""
