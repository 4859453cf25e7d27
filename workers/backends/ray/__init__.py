"""Runs on Ray: starting or joining it, placing the actors, and watching over them."""
