"""The Python functions that run a job in the calling process, and the scikit-learn classifier."""
