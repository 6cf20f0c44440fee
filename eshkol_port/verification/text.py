"""A report as a person reads it in a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from eshkol_lang.errors import aligned, counted
from eshkol_port.verification.report import Check, Fault, Report

_MOST_ALIKE = 12
_TITLES = {
    ("value", "reference"): "Values, against {}",
    ("weight", "reference"): "Weights, against the reference's",
    ("gradient", "reference"): "Gradients, against the reference's own",
    ("gradient", "differences"): "Gradients, against differences of the port (consistency only)",
    ("rule", "differences"): "Custom rules, against differences of their functions",
    ("mode", "reverse mode"): "Forward mode, against reverse mode",
}


def sections(report: Report) -> Iterator[tuple[str, list[Check]]]:
    for (kind, method), title in _TITLES.items():
        if checks := [c for c in report.checks if (c.kind, c.method) == (kind, method)]:
            yield title.format(report.reference or "nothing"), checks


def as_text(report: Report) -> str:
    lines = []
    for title, checks in sections(report):
        lines += [f"{title}:", *(f"  {line}" for line in aligned(_rows(checks)))]
    for fault in report.faults:
        lines += ["", f"{fault.summary}:", f"  --> {fault.file}:{fault.line}", fault.excerpt]
        lines += [f"  {label}: {text}" for label, text in details(fault)]
    lines += [""] * bool(report.faults) + [f"note: {text}" for text in report.notes]
    return "\n".join([*lines, conclusion(report)])


def details(fault: Fault) -> list[tuple[str, str]]:
    found = {
        "near the weight": fault.near,
        "in the reference": fault.node,
        "error": None if fault.error is None else f"{fault.error:.1e}",
        "likely cause": fault.cause,
    }
    return [(label, text) for label, text in found.items() if text]


def _rows(checks: Sequence[Check]) -> list[list[str]]:
    if checks[0].kind == "value":
        return [[*cells(check), check.case, check.note] for check in checks]
    rows = []
    plain = [check for check in checks if check.status == "pass" and not check.note]
    if plain[1:] and checks[0].kind != "rule":
        status, _, error = cells(max(plain, key=lambda check: check.error or 0))
        rows.append([status, counted(len(plain), "tensor"), error, ""])
        checks = [check for check in checks if check not in plain]
    for kind in dict.fromkeys((check.status, bool(check.note)) for check in checks):
        alike = [check for check in checks if (check.status, bool(check.note)) == kind]
        rows += [[*cells(check), check.note] for check in alike[:_MOST_ALIKE]]
        if rest := alike[_MOST_ALIKE:]:
            rows.append([cells(rest[0])[0], f"{len(rest):,} more", "", "see --json or --report"])
    return rows


def cells(check: Check) -> list[str]:
    error = ""
    if check.error is not None and check.tolerance is not None and check.status != "not checked":
        error = f"error {check.error:.1e} (limit {check.tolerance:.2g})"
    return ["FAIL" if check.status == "fail" else check.status, check.name, error]


def conclusion(report: Report) -> str:
    statuses = [check.status for check in report.checks]
    passed = f"Passed {counted(statuses.count('pass'), 'check')}"
    return {
        "fail": f"FAILED: {statuses.count('fail')} of {counted(len(statuses), 'check')}.",
        "not verified": "NOT VERIFIED: nothing was shown about part of the model. Try --inputs.",
        "partial": f"{passed}; {statuses.count('not checked')} not checked.",
        "pass": f"{passed}.",
    }[report.verdict]
