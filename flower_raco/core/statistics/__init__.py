"""The sums over records that a site can release, each with its sensitivity.

A sum's sensitivity is the most that adding or removing one person can change it.
"""
