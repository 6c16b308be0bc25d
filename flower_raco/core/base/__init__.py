"""Errors, files, arrays, settings, fixed-point arithmetic and devices."""
