"""Terminal, HTML, Markdown and JSON reports: pure functions of records."""
