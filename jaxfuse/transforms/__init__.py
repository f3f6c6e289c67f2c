"""The rewrites that passes share."""
