"""Adapt a shared model to one site's exact records. This is outside the privacy guarantee.

`adapt` is the entry point. `refit` fits the model to the site, `site_bounds` measures the job's
constraints there, and `search` moves the model until it meets them.
"""
