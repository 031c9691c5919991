"""What becomes of a run: its curves, its reports, predictions and exported models."""
