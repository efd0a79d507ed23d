"""Datasets: image selection, labels, transforms, and one reader per format."""
