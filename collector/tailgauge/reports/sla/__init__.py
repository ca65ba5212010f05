"""The SLA report in its five formats. `formats.render` is the way in."""
