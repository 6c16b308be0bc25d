"""The mathematics of objective perturbation: its solvers, and the published mechanism."""
