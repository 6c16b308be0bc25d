"""Train one model across sites with record-level differential privacy and rate constraints."""

import lazy_loader

# A deployed site imports this package anew for every message, so each name is loaded on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
