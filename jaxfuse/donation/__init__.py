"""Which arguments are state, and which result takes which buffer."""
