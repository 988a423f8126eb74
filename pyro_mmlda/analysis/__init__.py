"""What to do with a fit."""
