"""When to alert, in which words, and whom. No database, network or clock."""
