"""Measures what the site's own code lets an adversary see, on made-up records."""
