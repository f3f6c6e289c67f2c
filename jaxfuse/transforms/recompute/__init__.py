"""The backward pass works residuals out again, or fetches them. Only a limit asks for these.

The forward pass is split where little crosses from one part to the next. For each part, a minimum cut chooses
what to store, given a price in FLOPs for each byte, which rises until the step fits. Only what could be tiled
is repeated, and random bits: never effects, collectives, kernels, custom VJPs or factorizations.

The copies wait for the backward pass, so that XLA can't merge them with the originals: behind a barrier on a
GPU, and on a CPU, which drops barriers too early, behind a select on the cotangent.
"""
