"""A run's typed report, and its views as a page and as text."""
