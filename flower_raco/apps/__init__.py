"""Flower apps, for the simulation runtime and for real sites."""
