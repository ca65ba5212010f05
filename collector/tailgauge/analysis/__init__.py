"""Pure functions over requests and samples: no database, network or clock."""
