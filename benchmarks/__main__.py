"""`python -m benchmarks [NAME ...]` prints the table of targets. `... gpu` is a first run on a GPU."""

import sys

if sys.argv[1:2] == ["gpu"]:
    from benchmarks import gpu

    sys.exit(gpu.main(sys.argv[2:]))
else:
    from benchmarks import table

    table.main()
