"""Finding the number of topics or categories."""
