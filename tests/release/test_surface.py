import inspect
import typing

import pytest

import weighbridge
import weighbridge.torch
from tests.release.restore import RELEASES
from tests.release.surface import surface


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_that_was_released_has_gone(release):
    released = (release / "surface.txt").read_text().splitlines()
    assert sorted(set(released) - set(surface())) == []


def types_in(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from types_in(argument)


def test_the_types_that_public_functions_return_are_exported():
    exports = [getattr(m, name) for m in (weighbridge, weighbridge.torch) for name in m.__all__]
    methods = [f for name, f in vars(weighbridge.Client).items() if not name.startswith("_")]
    returned = {
        kind
        for function in filter(inspect.isfunction, exports + methods)
        for kind in types_in(typing.get_type_hints(function)["return"])
        if getattr(kind, "__module__", "").startswith("weighbridge")
    }
    assert weighbridge.Report in returned
    assert returned <= set(exports)
