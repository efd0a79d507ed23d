"""Loading, joining and filtering of the tables of one or more output directories."""
