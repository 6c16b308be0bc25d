"""The coordinator: it sends requests and post-processes the sums that come back."""
