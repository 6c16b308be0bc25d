"""Tools for data owners and site operators, which send nothing and spend no privacy budget."""
