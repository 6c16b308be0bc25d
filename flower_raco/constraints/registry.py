"""Every constraint that a job can name, by its `kind`."""

from flower_raco.constraints.custom import Custom
from flower_raco.constraints.named import (
    AccuracyParity,
    Churn,
    Constraint,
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

CONSTRAINTS: dict[str, type[Constraint]] = {
    "demographic_parity": DemographicParity,
    "equalized_odds": EqualizedOdds,
    "equal_opportunity": EqualOpportunity,
    "accuracy_parity": AccuracyParity,
    "parity_ratio": ParityRatio,
    "false_negative_rate": FalseNegativeRate,
    "false_positive_rate": FalsePositiveRate,
    "positive_rate": PositiveRate,
    "precision": Precision,
    "recall": Recall,
    "coverage": Coverage,
    "churn": Churn,
    "custom": Custom,
}
