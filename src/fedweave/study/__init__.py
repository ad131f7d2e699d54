"""A study: a file of analyses, run into tables and one report."""

from fedweave.study.findings import Finding, Findings
from fedweave.study.runner import run

__all__ = ["Finding", "Findings", "run"]
