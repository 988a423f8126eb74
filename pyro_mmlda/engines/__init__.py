"""The two ways to fit a topic model, and the questions that each fit answers."""
