"""What the page of a run shows, as plain data. `templates/run_macros.html` draws it."""
