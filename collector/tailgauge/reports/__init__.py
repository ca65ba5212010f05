"""Renders the documents that people send to others. The figures in them come from `analysis`.

- `sla` renders the SLA report as PDF, HTML, XLSX and CSV. Start with `sla.formats`.
- `diagnosis` builds an incident's evidence bundle.
- `recording` renders the page of `tailgauge analyze --html`.
- `benchmarks` renders the certificate of `tailgauge certify`.
"""
