"""`adapt`: one site's own version of a shared model. This is outside the privacy guarantee."""
