"""What `analyze` and `import` need to read a Prometheus: its flags, their meaning, and a progress bar."""
