"""What a training leaves: its model, history and report."""
