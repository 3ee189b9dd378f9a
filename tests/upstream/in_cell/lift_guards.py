"""A pytest plugin that runs only the tests that skip without a GPU, and lets them go on."""

import inspect
import re
import unittest

GUARD = re.compile(r"Only test when gpu is available|has no CPU kernel registered")
_skip = unittest.TestCase.skipTest


def _skip_unless_for_a_gpu(test, reason):
    if not GUARD.search(reason):
        _skip(test, reason)


def pytest_configure():
    unittest.TestCase.skipTest = _skip_unless_for_a_gpu


def _is_guarded(item):
    """Look in the test, and in the methods that it names. Decorators hide the test's own source."""
    if item.path.name.startswith("hkv_"):
        return True  # CPU cells exclude these files whole.
    _, *methods = re.split(r"(?m)^ {1,4}def ", inspect.getsource(item.cls)) if item.cls else [""]
    bodies = {method.partition("(")[0]: method for method in methods}
    own = bodies.get(item.originalname, "")
    return any(GUARD.search(body) for name, body in bodies.items() if f"{name}(" in own)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_guarded(item)])
    items[:] = filter(_is_guarded, items)
