"""Merge, prune and measure trained adapters, and count the memory that training needs."""
