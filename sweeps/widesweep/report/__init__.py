"""One self-contained HTML page about a store."""

from widesweep.report.page import write_report

__all__ = ["write_report"]
