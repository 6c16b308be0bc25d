"""Quadratic objective perturbation (QOP), in its default and its published variant."""
