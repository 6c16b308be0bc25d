"""Every constraint that a job can name, by its `kind`."""

from flower_raco.constraints.base import Constraint
from flower_raco.registry import Registry

CONSTRAINTS = Registry[str, Constraint](
    __package__,
    {
        "demographic_parity": ".named:DemographicParity",
        "equalized_odds": ".named:EqualizedOdds",
        "equal_opportunity": ".named:EqualOpportunity",
        "accuracy_parity": ".named:AccuracyParity",
        "parity_ratio": ".named:ParityRatio",
        "false_negative_rate": ".named:FalseNegativeRate",
        "false_positive_rate": ".named:FalsePositiveRate",
        "positive_rate": ".named:PositiveRate",
        "precision": ".named:Precision",
        "recall": ".named:Recall",
        "coverage": ".named:Coverage",
        "churn": ".named:Churn",
        "custom": ".custom:Custom",
    },
)
