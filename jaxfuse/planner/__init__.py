"""Which rewrites are made."""
