"""The kinds of constraint that a job file can name."""

from flower_raco.constraints import custom, named
from flower_raco.constraints.base import Constraint

CONSTRAINTS: dict[str, type[Constraint]] = {
    "demographic_parity": named.DemographicParity,
    "equalized_odds": named.EqualizedOdds,
    "equal_opportunity": named.EqualOpportunity,
    "accuracy_parity": named.AccuracyParity,
    "parity_ratio": named.ParityRatio,
    "false_negative_rate": named.FalseNegativeRate,
    "false_positive_rate": named.FalsePositiveRate,
    "positive_rate": named.PositiveRate,
    "precision": named.Precision,
    "recall": named.Recall,
    "coverage": named.Coverage,
    "churn": named.Churn,
    "custom": custom.Custom,
}
"""The class of each constraint, by the value of its `kind` key."""
