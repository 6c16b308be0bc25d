"""The parts that are shared by the strategies that train by clipped gradient descent."""
