"""Where a run's servers and workers live: in this process, on a virtual clock, or on Ray."""
