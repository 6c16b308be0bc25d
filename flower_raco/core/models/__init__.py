"""The model families. Only a network, or a GPU, makes this package import torch."""
