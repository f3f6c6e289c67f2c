"""What a jaxpr says: what is pure, what is known, where an axis leads, and how values are sharded."""
