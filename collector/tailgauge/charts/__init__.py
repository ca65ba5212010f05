"""Altair charts. Users' names enter them only as data."""
