"""`tune`: a race between variants of a flow, and one test of its winner on fresh rows."""
