"""What a reader sees: tables, plots and the HTML page."""
