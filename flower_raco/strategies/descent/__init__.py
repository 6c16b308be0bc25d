"""What the strategies that follow clipped gradients share."""
