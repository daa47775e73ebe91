"""The inspector at /ui: the page's files in `static/`, and its data in `views`."""
