"""A program after some passes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Finding


@dataclasses.dataclass(frozen=True)
class Stage:
    """The program as one pass left it."""

    name: str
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

    def after(self, name: str, jaxpr: ClosedJaxpr, options: Mapping[str, Any]) -> "Rewritten":
        if jaxpr is self.jaxpr and not options:
            return self
        stage = Stage(name, jaxpr, {**self.compiler_options, **options})
        earlier = self.stages[:-1] if self.stages and self.stages[-1].name == name else self.stages
        return Rewritten(jaxpr, stage.compiler_options, self.findings, (*earlier, stage))

    def noting(self, name: str, findings: Iterable[Finding]) -> "Rewritten":
        return dataclasses.replace(self, findings=(*self.findings, (name, tuple(findings))))

    def passes_that(self, kind: str) -> list[str]:
        return [name for name, found in self.findings if any(f.kind == kind for f in found)]
