"""A job's data: its sources, the order of its rows, and file formats."""
