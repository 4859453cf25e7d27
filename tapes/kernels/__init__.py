"""The arithmetic under the layers, on plain arrays: each routine beside its tuned CPU version."""
