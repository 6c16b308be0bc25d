"""Pretrained encoders of text and images: their files, their validation and their cache."""
