"""Measures `tailgauge analyze --prometheus` on a week of 50 replicas, and checks what it finds.

`scenes` simulates one replica, `cluster` arranges those scenes into a fleet's week, and `remote_write` loads
that into a real Prometheus.
"""
