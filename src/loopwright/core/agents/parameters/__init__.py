"""An agent's parameters, its copies and its fingerprint. Imported at first use."""
