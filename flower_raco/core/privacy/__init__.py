"""The plan, its privacy accounting, and what enforces it: noise, masks and the ledger."""
