"""Pretrained encoders, which turn a text or an image into a vector of features (an embedding)."""
