"""What a program would cost on a device."""

from jaxfuse.cost.model import Estimate, estimate
from jaxfuse.cost.target import Target, target_for
