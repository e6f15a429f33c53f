"""The dashboard: a read-only HTTP API, and the static page that draws it."""
