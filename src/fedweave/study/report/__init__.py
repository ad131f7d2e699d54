"""A study's report: one HTML file that needs no script and no network.

A figure is HTML around marks in SVG, which are placed by percentages. So it fits any width with its
text at full size, names wrap and stay text, and what stands beneath an axis lines up with it.
"""

from fedweave.study.report.page import write_report

__all__ = ["write_report"]
