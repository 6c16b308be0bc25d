"""The models that can be trained. Only a network, or a GPU, makes this import torch."""
