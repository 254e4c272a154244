import json

from hypothesis import given
from hypothesis import strategies as st

from engine.cli.main import main
from engine.plugin import Component, Feature, Requirement
from engine.plugin.capabilities import negotiate
from engine.plugin.matrix import build_matrix


def feature(name, *requires, traits="", optional=True):
    return Feature(name=name, traits=frozenset(traits), requires=requires, wanted=bool, optional=optional)


def needs(trait, *kinds):
    return Requirement(trait, kinds or None, "")


DEVICE = Component(kind="device", name="device")


def test_fallbacks_cascade():
    chain = [
        feature("a", needs("B")),
        feature("b", needs("C"), traits="B"),
        feature("c", needs("D", "device"), traits="C"),
    ]
    assert list(negotiate([DEVICE, *chain]).fallbacks) == ["c", "b", "a"]


def test_a_feature_is_not_lost_to_one_that_goes_anyway():
    agreement = negotiate([DEVICE, feature("a", needs("X", "feature")), feature("b", needs("Y", "device"))])
    assert list(agreement.fallbacks) == ["b"]


def test_an_optional_feature_gives_way_to_a_required_one():
    agreement = negotiate([feature("must", needs("X", "feature"), optional=False), feature("may")])
    assert (list(agreement.fallbacks), agreement.refusals) == (["may"], [])


@st.composite
def components(draw, kinds=((), ("feature",), ("format",), ("feature", "format"))):
    requirements = st.builds(lambda t, k: needs(t, *k), st.sampled_from("XYZ"), st.sampled_from(kinds))
    parts = []
    for index in range(draw(st.integers(2, 6))):
        requires, traits = (
            tuple(draw(st.lists(requirements, max_size=2))),
            draw(st.frozensets(st.sampled_from("XYZ"))),
        )
        if draw(st.booleans()):
            parts.append(Component(kind="format", name=str(index), traits=traits, requires=requires))
        else:
            parts.append(feature(str(index), *requires, traits=traits, optional=draw(st.booleans())))
    return parts


@given(components(), st.randoms())
def test_agreements_are_sound_and_ignore_discovery_order(parts, rng):
    agreement = negotiate(parts)
    assert negotiate(rng.sample(parts, len(parts))) == agreement
    assert all(part in agreement.active or part.optional for part in parts)
    unmet = set()
    for part in agreement.active:
        others = [other for other in agreement.active if other != part]
        for need in part.requires:
            held = [
                need.trait in other.traits for other in others if need.of is None or other.kind in need.of
            ]
            if not (all(held) if need.of else any(held)):
                unmet.add(part)
    assert unmet == {conflict.demanding for conflict in agreement.refusals}


@given(components(kinds=[("feature",), ("format",)]))
def test_the_matrix_says_what_start_up_would_do(parts):
    for cell in build_matrix(parts):
        agreement = negotiate([cell.first, cell.second])
        assert cell.verdict == (
            "refused" if agreement.refusals else "falls back" if agreement.fallbacks else "works"
        )


def test_the_matrix_command_includes_plugins(capsys):
    assert (
        main(["matrix", "--json", "--plugins", "tests.support.plugins.int8,tests.support.plugins.steer"]) == 0
    )
    cells = json.loads(capsys.readouterr().out)
    verdicts = {frozenset(part["name"] for part in cell["pair"]): cell["verdict"] for cell in cells}
    assert verdicts[frozenset({"int8", "steer"})] == "works"
    assert verdicts[frozenset({"int8", "cuda_graphs"})] == "falls back"
    assert verdicts[frozenset({"bfloat16", "cuda<8.0"})] == "refused"
    assert frozenset({"cpu", "cuda"}) not in verdicts
