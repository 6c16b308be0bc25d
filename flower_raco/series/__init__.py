"""`frontier` and `tune`: several trainings in one plan, and so under one epsilon."""
