"""Runs on Ray: starting or joining it, placing the actors, and monitoring them."""
