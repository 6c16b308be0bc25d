"""Training in one process, with the same strategy and ClientApp as any other run."""
