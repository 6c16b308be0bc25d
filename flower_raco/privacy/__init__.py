"""The plan, its accounting, and what enforces it: noise, masks and the ledger."""
