"""Whether a row is of no known category, judged from a summary of fixed size."""
