"""Generates one GPU kernel from the description of a group of elementwise equations.

`group` and `operations` describe the work, and don't load Pallas. `generate` writes the kernel's
body against a `backend`, which `mosaic` and `triton` implement. `build` traces it, and `primitive`
puts it in a program. `probe` finds whether a back end works, and `agreement` shares that in a job.
"""
