"""What the servers hold: weights, their split over shards, and checkpoints."""
