"""One verdict on kernels for all the processes of a job."""

from collections.abc import Collection

from jaxfuse._jax.meeting import answers

PATIENCE_SECONDS = 30


class NoAnswer(Exception):
    """A process gave no verdict in time. The message says which."""


def agreed(question: str, processes: Collection[int], own_fault: str | None) -> str | None:
    """The first fault that any of `processes` found. One that comes late gets the same answer."""
    if (faults := answers(question, processes, own_fault, PATIENCE_SECONDS)) is None:
        raise NoAnswer("the processes can't compare their GPUs without jax.distributed")
    for process in sorted(processes):
        if process not in faults:
            raise NoAnswer(
                f"process {process} did not compile this step in time, so whether its GPUs run "
                f"kernels is not known. A call waits {PATIENCE_SECONDS} s for it, and lower doesn't"
            )
        if faults[process]:
            return f"in process {process}, {faults[process]}"
    return None
