"""Tables: the public schema, reading files, and encoding each cell on its own."""
