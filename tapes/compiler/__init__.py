"""`tapes.compile`: trace a function once, fuse its steps, and replay them without tapes."""
