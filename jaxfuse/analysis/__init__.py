"""What a jaxpr says: what is pure, what is known, how axes flow, and how values are sharded."""
