"""The clusters of rows, found without labels, at which every fit begins."""
