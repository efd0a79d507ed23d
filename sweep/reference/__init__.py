"""References that are generated from the source: docs/reference.md, docs/api.md and `advsweep list`."""
