"""File formats. `files.READERS` lists them, and says how to add one."""
