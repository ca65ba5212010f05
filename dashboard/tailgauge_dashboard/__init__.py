"""The Streamlit pages. They read through `tailgauge.client` and draw with `tailgauge.charts`."""
