"""Recording a run, and replaying it. docs/journal.md describes what is stored."""
