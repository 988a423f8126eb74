"""Structure, checking and batching of multimodal data. Nothing here knows of Pyro."""
