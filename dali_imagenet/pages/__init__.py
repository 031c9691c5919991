"""The HTML pages, report.html and audit.html: their data, their templates and their pictures."""
