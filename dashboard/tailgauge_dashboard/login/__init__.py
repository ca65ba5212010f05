"""Signing in, before anything of Streamlit can be reached."""
