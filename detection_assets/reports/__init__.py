"""Self-contained HTML reports and preview pictures."""
