"""Learning as rows arrive, from statistics whose size does not depend on the rows seen."""
