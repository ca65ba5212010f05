"""Objectives judged, and the SLA report."""
