"""Measurements made from trained adapters and from records."""
