"""An agent's parameters, its copies and its fingerprint. Imported at first use.

Where to look:

    keys.py, kinds.py           name each argument, and say which plain data it takes
    copying.py, models.py       build the changed agents again; keep keys with their providers
    files.py                    the TOML file and `--set`
    fingerprint.py, secrets.py  hash the arguments, the code and what it reads, without keys
    libraries.py, iterators.py  find the content of other libraries' objects
    state.py, bytecode.py       find what the code changes, which the hash leaves out
"""
