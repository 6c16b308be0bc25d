"""Tools for a data owner or a site's operator. They send nothing and spend no privacy budget."""
