"""File formats. `files.read` picks one by content."""
