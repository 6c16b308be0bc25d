"""The plots that get a section of report.html, in its order. Each key is that section's id."""

from flower_raco.registry import Registry
from flower_raco.report.plots.base import Plot

PLOTS = Registry[str, Plot](__package__)
PLOTS["curves"] = ".curves:Curves"
