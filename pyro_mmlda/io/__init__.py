"""Files: reading data, the saved model, and writing without loss."""
