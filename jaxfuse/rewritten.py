"""A program after some passes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Finding


@dataclasses.dataclass(frozen=True)
class Stage:
    """The program as one pass left it. `section` is the place of that pass's findings."""

    section: int
    jaxpr: ClosedJaxpr
    compiler_options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Rewritten:
    """A jaxpr, with the options that the passes asked for and, by pass, what they reported.

    Attributes:
        stages: One for each pass that changed something, from which a report tells its gain.
    """

    jaxpr: ClosedJaxpr
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    findings: tuple[tuple[str, tuple[Finding, ...]], ...] = ()
    stages: tuple[Stage, ...] = ()

    def after(self, jaxpr: ClosedJaxpr, options: Mapping[str, Any]) -> "Rewritten":
        """With the work of the pass whose findings come next."""
        if jaxpr is self.jaxpr and not options:
            return self
        stage = Stage(len(self.findings), jaxpr, {**self.compiler_options, **options})
        earlier = (each for each in self.stages if each.section != stage.section)
        return Rewritten(jaxpr, stage.compiler_options, self.findings, (*earlier, stage))

    def noting(self, name: str, findings: Iterable[Finding]) -> "Rewritten":
        return dataclasses.replace(self, findings=(*self.findings, (name, tuple(findings))))

    def passes_that(self, kind: str) -> list[str]:
        return [name for name, found in self.findings if any(f.kind == kind for f in found)]
