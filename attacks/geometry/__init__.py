"""The geometry of each norm. Images and perturbations are flat, with shape (batch_size, feature_count)."""
