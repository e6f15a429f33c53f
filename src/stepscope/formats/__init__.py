"""One module per file format, between bytes and records. ``docs/format.md`` describes them."""
