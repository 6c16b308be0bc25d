"""A site: the only code that holds records during a training."""
