"""The worker: it takes a lease, computes and sums the deltas of its slots, and pushes them."""
