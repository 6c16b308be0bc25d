"""Reading tables and encoding them, so that no record affects another."""
