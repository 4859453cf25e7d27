"""The host process: its limits, its shared state and its packages."""
