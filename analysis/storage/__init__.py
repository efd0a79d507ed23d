"""The results format, and access to the files of one output directory."""
