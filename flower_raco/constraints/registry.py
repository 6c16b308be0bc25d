"""Every constraint that a job can name, by its `kind`."""

from flower_raco.constraints.base import Constraint
from flower_raco.registry import Registry

CONSTRAINTS = Registry[str, Constraint](__package__)
CONSTRAINTS["demographic_parity"] = ".named:DemographicParity"
CONSTRAINTS["equalized_odds"] = ".named:EqualizedOdds"
CONSTRAINTS["equal_opportunity"] = ".named:EqualOpportunity"
CONSTRAINTS["accuracy_parity"] = ".named:AccuracyParity"
CONSTRAINTS["parity_ratio"] = ".named:ParityRatio"
CONSTRAINTS["false_negative_rate"] = ".named:FalseNegativeRate"
CONSTRAINTS["false_positive_rate"] = ".named:FalsePositiveRate"
CONSTRAINTS["positive_rate"] = ".named:PositiveRate"
CONSTRAINTS["precision"] = ".named:Precision"
CONSTRAINTS["recall"] = ".named:Recall"
CONSTRAINTS["coverage"] = ".named:Coverage"
CONSTRAINTS["churn"] = ".named:Churn"
CONSTRAINTS["custom"] = ".custom:Custom"
