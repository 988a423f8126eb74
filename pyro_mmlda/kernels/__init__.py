"""The inner loops: products over non-zeros, and k-means."""
