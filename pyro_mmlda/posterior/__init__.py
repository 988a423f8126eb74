"""A row's posterior and evidence under a fitted model."""
