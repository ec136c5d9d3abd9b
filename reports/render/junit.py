"""Writes checks as JUnit XML, which CI systems show beside the tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from reports.document import one_line


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Literal["passed", "failure", "error", "skipped"]
    message: str = ""


def render(suite: str, cases: Sequence[Case]) -> str:
    outcomes = [case.outcome for case in cases]
    totals = {
        "name": one_line(suite),
        "tests": str(len(cases)),
        "failures": str(outcomes.count("failure")),
        "errors": str(outcomes.count("error")),
        "skipped": str(outcomes.count("skipped")),
    }
    root = ElementTree.Element("testsuites")
    parent = ElementTree.SubElement(root, "testsuite", totals)
    for case in cases:
        names = {"classname": one_line(suite), "name": one_line(case.name)}
        element = ElementTree.SubElement(parent, "testcase", names)
        if case.outcome == "passed":
            ElementTree.SubElement(element, "system-out").text = one_line(case.message)
        else:
            ElementTree.SubElement(element, case.outcome, message=one_line(case.message))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
