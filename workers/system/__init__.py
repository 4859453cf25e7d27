"""The host process: its limits, its shared state, its packages and its log."""

import logging

logger = logging.getLogger("tapefleet")
