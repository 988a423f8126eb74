"""The start, the SVI loop and importance sampling."""
