"""All SQL, and the embedded Postgres."""
