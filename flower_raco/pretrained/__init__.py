"""Pretrained encoders: finding their files, running them, and keeping what they gave."""
