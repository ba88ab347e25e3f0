"""One report, a table of several, and their text, JSON and HTML."""
