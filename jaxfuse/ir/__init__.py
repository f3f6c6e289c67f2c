"""Reading a jaxpr: its values, dependencies and control flow, and the rules by primitive."""

from jaxfuse.ir.control_flow import LOOPS, Control, bodies, control, form_of
from jaxfuse.ir.dependencies import Graph, connected_groups, reachable, variables
from jaxfuse.ir.inlining import inline_calls
from jaxfuse.ir.primitives import is_linear, rule_for
from jaxfuse.ir.rules import Family, Form, Kind, Price, Slope
from jaxfuse.ir.scopes import Scope, Site, descend, holds, walk, with_nested
from jaxfuse.ir.source import user_line
from jaxfuse.ir.values import is_array, is_inexact, nbytes, size
