"""Specs, the training path, records and executors."""
