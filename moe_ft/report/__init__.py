"""Pages, plots and tables made from report.json."""
