"""Reading a data owner's own files, with warnings. This is outside the privacy guarantee."""
