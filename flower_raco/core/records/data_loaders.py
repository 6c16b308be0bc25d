"""Refusing a PyTorch `DataLoader` that is given in place of its data set."""

import sys

from flower_raco.core.base.errors import UserError


def require_no_data_loader(source: object) -> None:
    """Refuse a PyTorch `DataLoader`, whose batches are not the samples that a plan accounts for.

    Args:
        source: The data that a user or a loader gave.

    Raises:
        UserError: If `source` is a `DataLoader`.
    """
    torch_data = sys.modules.get("torch.utils.data")  # A table must not wait for torch's import.
    if torch_data and isinstance(source, torch_data.DataLoader):
        raise UserError(
            "the data is a DataLoader; pass its .dataset instead. Sites draw their own batches, as "
            "the privacy guarantee requires. If its sampler favours a rare class, give the job a "
            "recall floor instead"
        )
