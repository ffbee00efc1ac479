"""Names that a plain call does without, such as the types of its options.

The code that every program loads names them as `features.Store`, which imports one when it gets
there. Unlike an import for type checkers alone, that leaves the annotations readable at run time.
"""

from typing import TYPE_CHECKING

from ..values.lazy import lazy_exports

if TYPE_CHECKING:
    from ..journal.record import record_of
    from ..journal.store import Store
    from ..values.client import Client
    from ..values.question import Question
    from ..workspace.settings import Workspace
    from .branches import Branch
    from .run import Run
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        **{
            ".journal.record": "record_of",
            ".journal.store": "Store",
            ".values.client": "Client",
            ".values.question": "Question",
            ".workspace.settings": "Workspace",
        },
        branches="Branch",
        run="Run",
    )

__all__ = ["Branch", "Client", "Question", "Run", "Store", "Workspace", "record_of"]
