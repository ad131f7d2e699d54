"""The report: one HTML file that needs no script and no network, made from run folders alone."""

from fedweave.experiment.report.page import write_report

__all__ = ["write_report"]
