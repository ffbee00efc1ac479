"""The call tree and everything that works at every depth of it."""
