"""Train one model across sites with record-level differential privacy and rate constraints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flower_raco.apps.coordinator import server_app
    from flower_raco.apps.simulation import simulation_apps
    from flower_raco.client.deployed import client_app
    from flower_raco.constraints.custom import rate
    from flower_raco.constraints.named import (
        AccuracyParity,
        Churn,
        Coverage,
        DemographicParity,
        EqualizedOdds,
        EqualOpportunity,
        FalseNegativeRate,
        FalsePositiveRate,
        ParityRatio,
        PositiveRate,
        Precision,
        Recall,
    )
    from flower_raco.data.adult import load_adult
    from flower_raco.errors import DataWarning, PrivacyWarning, UserError
    from flower_raco.job.job import Job, Privacy
    from flower_raco.local.estimator import RaCOClassifier
    from flower_raco.local.fit import fit
    from flower_raco.local.series import frontier, tune
    from flower_raco.report.run import Run
    from flower_raco.server.adaptive_clipping import AdaptiveClipping
    from flower_raco.server.qop import QOP
    from flower_raco.server.raco.strategy import RaCO

__all__ = [
    "QOP",
    "AccuracyParity",
    "AdaptiveClipping",
    "Churn",
    "Coverage",
    "DataWarning",
    "DemographicParity",
    "EqualOpportunity",
    "EqualizedOdds",
    "FalseNegativeRate",
    "FalsePositiveRate",
    "Job",
    "ParityRatio",
    "PositiveRate",
    "Precision",
    "Privacy",
    "PrivacyWarning",
    "RaCO",
    "RaCOClassifier",
    "Recall",
    "Run",
    "UserError",
    "client_app",
    "fit",
    "frontier",
    "load_adult",
    "rate",
    "server_app",
    "simulation_apps",
    "tune",
]

# A deployed site imports this package anew for every message, so each name is loaded on first use.
_HOMES = {
    "AdaptiveClipping": "server.adaptive_clipping",
    "DataWarning": "errors",
    "Job": "job.job",
    "Privacy": "job.job",
    "QOP": "server.qop",
    "RaCO": "server.raco.strategy",
    "PrivacyWarning": "errors",
    "RaCOClassifier": "local.estimator",
    "Run": "report.run",
    "UserError": "errors",
    "client_app": "client.deployed",
    "fit": "local.fit",
    "frontier": "local.series",
    "tune": "local.series",
    "load_adult": "data.adult",
    "rate": "constraints.custom",
    "server_app": "apps.coordinator",
    "simulation_apps": "apps.simulation",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'constraints.named')}"), name)


def __dir__() -> list[str]:
    return __all__
