"""The scikit-learn faces of the models, and saving them."""
