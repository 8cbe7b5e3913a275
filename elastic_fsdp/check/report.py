"""What a check found."""

import textwrap
from dataclasses import dataclass, field

from elastic_fsdp.storage import redact
from elastic_fsdp.text import printable


@dataclass(frozen=True)
class CheckReport:
    """The result of a check. `str()` gives all of it as text."""

    ok: bool
    """Whether it trained as in a plain loop, apart from the differences that are expected."""
    findings: tuple[str, ...] = ()
    """What differs or failed, where, and the likely cause. One that leaves `ok` true begins with "Expected"."""
    notices: tuple[str, ...] = ()
    """What a run would tell you, and what is worth a look."""
    left_out: tuple[str, ...] = ()
    """What was not checked, or was checked at a smaller size."""
    compared: str = ""
    """What was run."""

    def __str__(self) -> str:
        lines = [f"The check {'passed' if self.ok else 'failed'}. {self.compared}".strip()]
        for title, items in (("Findings", self.findings), ("Notices", self.notices), ("Left out", self.left_out)):
            if items:
                lines += ["", f"{title}:", *(f"- {textwrap.indent(item, '  ').lstrip()}" for item in items)]
        return "\n".join(map(printable, "\n".join(lines).expandtabs().split("\n")))


@dataclass
class Draft:
    """The parts of a report, as they come in."""

    faults: list[str] = field(default_factory=list)
    expected: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    compared: str = ""

    def extend(self, other: "Draft") -> None:
        self.faults += other.faults
        self.expected += other.expected
        self.notices += other.notices
        self.left_out += other.left_out

    def finish(self) -> CheckReport:
        findings = [*self.faults, *(f"Expected: {text}" for text in self.expected)]
        parts = [tuple(dict.fromkeys(map(redact, part))) for part in (findings, self.notices, self.left_out)]
        return CheckReport(not self.faults, parts[0], parts[1], parts[2], self.compared)
