"""A site: its policy, its stored records, and how it answers a coordinator."""
