"""The backward pass works residuals out again, or fetches them. Only a limit asks for these."""
