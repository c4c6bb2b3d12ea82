import pytest

from refcompiler import RefCompilerError
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.results import expectations
from refcompiler.testing.results.expectations_update import update

FACTS = {"device": "cpu", "executor": "simulator", "version": "1.4.0", "torch": "2.13.0+cpu"}
TEXT = """\
# Known outcomes

a/one   wrong  rounds café prices: see #12
a/two   fallback [device=cuda] only there
a/three error [executor=simulator, version<1.5, torch>=2.13] here
a/three passed  elsewhere
"""


def read(tmp_path, content):
    path = tmp_path / "known.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return expectations.read(path, FACTS)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("   ", "\t"),
    ],
)
def test_the_lines_that_apply(tmp_path, content):
    assert read(tmp_path, content) == {
        "a/one": expectations.Expectation(Outcome.WRONG, "rounds café prices: see #12"),
        "a/three": expectations.Expectation(Outcome.ERROR, "here"),
    }


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("a/four", "expected a case id, an outcome and a reason"),
        ("a/four broken why", "'broken' is not one of passed, fallback"),
        ("a/? wrong why", "'a/\\?' is not a case id"),
        ("a/four wrong", "a/four has no reason"),
        ("a/four wrong [gpu] why", "'gpu' is not like device=cuda"),
        ("a/four wrong [device=cpu why", "qualifiers go in one pair"),
        ("a/four wrong [version<new] why", "cannot apply"),
        ("a/one error again", "line 3 gives a/one another outcome"),
    ],
)
def test_a_malformed_line_gets_its_number(tmp_path, line, problem):
    with pytest.raises(RefCompilerError, match=f"known.txt, line 7: {problem}"):
        read(tmp_path, TEXT + line)


def test_any_change_but_a_skip_is_a_surprise(tmp_path):
    def tolerated(known, case_id):
        return {each.value for each in Outcome if not expectations.surprise(each, known, case_id)}

    known = read(tmp_path, TEXT)
    assert tolerated(known, "a/one") == {"wrong", "skipped"}
    assert tolerated(known, "a/unlisted") == {"passed", "skipped"}
    assert tolerated(None, "a/one") == {"passed", "skipped", "fallback", "unsupported"}


def test_a_cases_own_line_beats_a_pattern_and_a_longer_pattern_a_shorter(tmp_path):
    known = read(tmp_path, "a/* fallback all\na/*/half/* wrong some\na/b/half/c passed one\n")
    outcomes = {"a/b": "fallback", "a/b/half/d": "wrong", "a/b/half/c": "passed", "b/a/c": "passed"}
    for case_id, wanted in outcomes.items():
        accepted = [o for o in Outcome if not expectations.surprise(o, known, case_id)]
        assert set(accepted) == {Outcome(wanted), Outcome.SKIPPED}


def updated(path, outcomes, stale=(), message="why"):
    cases = [{"id": id, "outcome": x, "message": message} for id, x in outcomes.items()]
    update(path, cases, FACTS, stale)
    known = expectations.read(path, FACTS)
    assert not any(expectations.surprise(Outcome(x), known, id) for id, x in outcomes.items())
    return path.read_bytes()


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_an_update_touches_only_what_changed(tmp_path, encoding, newline):
    def stored(text):
        return text.replace("\n", newline).encode(encoding)

    path = tmp_path / "known.txt"
    path.write_bytes(stored(TEXT + "b/* fallback all\nb/gone wrong old\nc/unrun error kept"))
    outcomes = {"a/one": "wrong", "a/two": "crashed", "a/three": "passed", "b/x": "passed"}
    outcomes |= {"b/y": "fallback", "c/unrun": "skipped"}
    kept = TEXT.replace("a/three error [executor=simulator, version<1.5, torch>=2.13] here\n", "")
    expected = stored(
        kept + "b/* fallback all\nc/unrun error kept\n"
        "a/two crashed [device=cpu] why\nb/x passed [device=cpu] why\n"
    )
    assert updated(path, outcomes, {"b/gone"}) == expected
    assert updated(path, outcomes) == expected


@pytest.mark.parametrize(
    "message", ["", "[device=cuda] x", "[[", "a\rb/c wrong d\x85\ud800", "x" * 999]
)
def test_any_message_makes_one_readable_line(tmp_path, message):
    written = updated(tmp_path / "new" / "known.txt", {"a/one": "error"}, message=message)
    assert len(written.splitlines()) == 2 and len(written) < 250


def test_stale_lines(tmp_path):
    path = tmp_path / "known.txt"
    path.write_text(TEXT + "a/t* wrong pattern\nb/* wrong pattern\n")
    stale = expectations.stale(expectations.lines_of(path, FACTS), {"a/one", "a/three"})
    assert [(line.number, line.key) for line in stale] == [(4, "a/two"), (8, "b/*")]


def test_a_byte_that_is_not_utf8_gets_its_line_number(tmp_path):
    with pytest.raises(RefCompilerError, match="line 3: not UTF-8"):
        read(tmp_path, TEXT.encode("cp1252"))
