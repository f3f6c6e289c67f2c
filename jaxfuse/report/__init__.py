"""What the passes did, as data and as text."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Report:
    findings: Any

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: {f.kind}: {f.message} {f.line or ''} {f.hint or ''}"
            for name, found in self.findings
            for f in found
        )


def build_report(call: Any, program: Any, findings: Any, context: Any) -> Report:
    return Report(findings)
