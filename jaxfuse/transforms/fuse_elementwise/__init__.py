"""A rewrite."""
