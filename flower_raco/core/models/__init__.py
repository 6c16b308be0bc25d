"""The models that can be trained, and the checks that a network must pass first.

Importing this package does not import torch. Only building a network, or using a GPU, does.
"""
