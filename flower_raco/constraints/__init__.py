"""Constraints on the rates of a model's predictions, such as a recall or a gap between groups.

Every rate is computed from a histogram, so nothing in this package sees a record. The histogram
has a column for each predicted class and a row for each stratum, which is one combination of a
label and the values of some group columns.
"""
