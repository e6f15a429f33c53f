"""The routes of the API, a module for each view. ``docs/http-api.md`` describes them."""
