"""Two marks that thin a product of parameters. Each deals out the values of one parameter.

Every combination of a test's other parameters still runs, and so does each dealt value.

- `pairwise(name)` also has each dealt value meet each value of the others. A fixture's or a
  module's parameter is the same one in all of a file's tests, so they may meet in different tests.
- `either_loop` deals out the event loops, for cases that differ only in their data.

Neither suits a test that picks its own work by the dealt value, as `seeds.share` does.
"""

from collections import Counter, defaultdict


def thinned(items):
    """Return the items that the marks leave, in their order."""
    variants = defaultdict(list)  # the items that differ only in the dealt parameter
    pairs = {}
    for item in items:
        pairwise = item.get_closest_marker("pairwise")
        is_data = item.get_closest_marker("either_loop")
        if not (pairwise or is_data) or item.get_closest_marker("services"):
            continue
        name = "anyio_backend" if is_data else pairwise.args[0]
        values = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if name in values:
            dealt = id(values.pop(name))
            case = _case_of(item, values)
            variants[case].append(item)
            pairs[item] = [(each, dealt) for each in (case[:1] if is_data else case)]

    met = Counter()
    spare = set(pairs)

    def keep(item):
        spare.remove(item)
        met.update(pairs[item])

    def familiarity(item):
        """Prefer the item with the most new pairs, and then the one with the rarest."""
        counts = [met[pair] for pair in pairs[item]]
        return -counts.count(0), sum(counts)

    for alike in variants.values():
        keep(min(alike, key=familiarity))
    for item, its_pairs in pairs.items():
        if not all(met[pair] for pair in its_pairs):
            keep(item)
    return [item for item in items if item not in spare]


def _case_of(item, values):
    """Return the test and its values. They go by identity, since few can be hashed."""
    test = item.path, item.originalname
    own = []
    for mark in item.own_markers:
        if mark.name == "parametrize":  # a row of one mark is one value
            names = mark.args[0]
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            row = tuple((name, id(values.pop(name))) for name in names if name in values)
            own.append((test, row))
    return test, *own, *((item.path, name, id(value)) for name, value in values.items())
