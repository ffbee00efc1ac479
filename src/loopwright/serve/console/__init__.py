"""The console: pages on a store, written on the public API alone.

`app.py` has the routes and what every request passes through, and `visit.py` what a page is given.
Each other module is one part of the site. The console keeps nothing of its own: an action writes
to the store and a supervisor does the work, so a restart loses nothing.
"""

from .app import console_app

__all__ = ["console_app"]
