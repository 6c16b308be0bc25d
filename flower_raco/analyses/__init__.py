"""What the coordinator does with the sites' replies: evaluate, train or compare models."""
