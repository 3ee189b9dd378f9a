"""Which values are secrets, and the forms in which they are found."""

import base64
import bz2
import gzip
import io
import json
import lzma
import random
import string
import sys
import tarfile
import zipfile
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.agent.protocol import Ended, Output, Prompt, Stamped
from harness.execution.intake import Intake
from harness.results import outcomes
from harness.results.names import selector_of
from harness.util import masking
from harness.util.masked_files import make_safe


@pytest.fixture(autouse=True)
def no_secrets_yet(monkeypatch):
    monkeypatch.setattr(masking, "_secrets", masking._Secrets())


@pytest.mark.parametrize("name", ["API_TOKEN", "DB_PASS", "GH_PAT", "SSH_PRIVATE_KEY", "my_passwd"])
@pytest.mark.parametrize("form", [str, repr, ascii, json.dumps, lambda text: quote(text, safe="")])
def test_a_secret_is_masked_however_it_is_printed(name, form):
    secret = "hun/ter'2\"é\\x"
    masking.learn_secrets({name: secret})
    assert masking.mask(form(secret)).strip("'\"") == "****"
    assert masking.masked({"said": [f"is {form(secret)}"]})["said"][0].count("ter") == 0


@pytest.mark.parametrize("name", ["PATH", "PWD", "TOKENIZERS_PARALLELISM", "BUILDKITE_STEP_KEY"])
def test_an_ordinary_variable_is_no_secret(name):
    masking.learn_secrets({name: "ordinary"})
    assert masking.mask("ordinary") == "ordinary"


def test_a_key_is_masked_line_by_line():
    masking.learn_secrets({"DEPLOY_KEY": "first line\nsecond line\n"})
    assert masking.mask("[0]first line\n[0]second line") == "[0]****\n[0]****"


def test_the_password_in_a_url_is_masked_by_itself_too():
    masking.learn_secrets({"INDEX": "https://me:p%40ssword@example.invalid/simple"})
    assert masking.mask("p@ssword or p%40ssword") == "**** or ****"


def test_a_short_secret_is_masked_only_as_a_whole_word():
    masking.learn_secrets({"A_TOKEN": "test", "B_TOKEN": "1", "C_TOKEN": "true"})
    assert masking.mask("test test_a 1 true") == "**** test_a 1 true"
    assert masking.masked_variables({"B_TOKEN": "1"}) == {"B_TOKEN": "****"}


def test_a_secret_that_is_one_of_our_words_changes_no_verdict():
    masking.learn_secrets({"PASSWORD": "failed"})
    test = masking.masked(outcomes.Test("t.py::test[failed]", "failed", message="it failed"))
    assert (test.verdict, test.message, selector_of(test.id)) == ("failed", "it ****", "t.py::test")


def test_a_count_of_tokens_is_no_secret():
    variables = {"MAX_TOKENS": "4096", "API_TOKENS": "a1b2c3", "PIN_TOKEN": "8192"}
    masking.learn_secrets(variables)
    assert masking.mask("4096 a1b2c3 8192") == "4096 **** ****"
    assert masking.masked_variables(variables)["MAX_TOKENS"] == "4096"


def test_both_ends_of_a_secret_that_pytest_shortened_are_masked():
    masking.learn_secrets({"API_TOKEN": "fake-0123456789abcdefghijklmnopqrstuvwxyz"})
    assert (
        masking.mask("assert 'fake-0123456...nopqrstuvwxyz' == ''") == "assert '****...****' == ''"
    )
    assert masking.mask("fake... and so on ...xyz") == "fake... and so on ...xyz"


@given(st.integers(0, 28), st.integers(12, 40), st.text(" .-\n", max_size=13))
def test_any_long_piece_is_masked_wherever_it_stands(start, length, before):
    secret = "".join(random.Random(0).choices(string.ascii_letters, k=40))
    masking.learn_secrets({"API_TOKEN": secret})
    piece = secret[start : start + length]
    assert masking.mask(f"{before}{piece} {piece}!") == f"{before}**** ****!"


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("user", ["", "a", "a:", "ab:"])
def test_base64_is_masked_at_any_offset(encode, user):
    masking.learn_secrets({"PASSWORD": "hunter2???>>"})
    assert len(masking.mask(encode(f"{user}hunter2???>>".encode()).decode()).replace("*", "")) < 8


def test_a_secret_path_or_url_leaves_its_neighbours_readable():
    hook = "https://hooks.example.invalid/services/A1b2C3d4E5f6G7h8J9"
    masking.learn_secrets({"A_CREDENTIALS": "/home/somebody/project/key.json", "A_SECRET": hook})
    innocent = "/home/somebody/project/test_a.py https://hooks.example.invalid/docs"
    assert masking.mask(f"{innocent} {hook} {hook[-15:]}") == f"{innocent} **** ****"


def test_a_secret_that_a_cell_prints_in_two_writes_is_masked():
    masking.learn_secrets({"PASSWORD": "hunter2"})
    events = []
    intake = Intake(lambda stamped: events.append(stamped.event))
    for event in (Output(0, "a\nhun"), Output(1, "b"), Output(0, "ter2"), Prompt(0), Ended()):
        intake.feed(Stamped(event, 0, 0))
    assert events == [Output(0, "a\n"), Output(0, "****"), Prompt(0), Output(1, "b"), Ended()]


def test_a_key_that_starts_with_a_slash_is_not_taken_for_a_path():
    key = "/k3Qx9/Tb7+mW2/aZ8pLr4/Vn6Yc1+Hd5/Js0FgE"
    masking.learn_secrets({"A_SECRET": key})
    assert masking.mask(f"cut at {key[:20]}") == "cut at ****"


def zipped(content, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("other", "other")
        archive.writestr("member", content)
    return file.getvalue()


def tarred(content):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in {"broken": b"PK\3\4", "member": content}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def cut_short(content):
    return gzip.compress(content)[:-8]


def zipapp(content):
    return b"#!/usr/bin/env python\n" + zipped(content)


PACKERS = [gzip.compress, bz2.compress, lzma.compress, zipped, tarred, zipapp]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("inner", [*PACKERS, cut_short])
def test_a_secret_is_found_in_an_archive_in_an_archive(tmp_path, inner, encoding):
    secret = "hunter2-hunter2"
    file = tmp_path / "artifact"
    masking.learn_secrets({"API_TOKEN": secret})
    for outer in (*PACKERS, lambda content: gzip.compress(tarred(content))):
        for word in (secret, "harmless"):
            file.write_bytes(outer(inner(f"{'filler ' * 200}{word}".encode(encoding))))
            assert make_safe(file) == (word != secret)


@pytest.mark.parametrize(
    "content",
    [lzma.compress(b"ok"), zipped(lzma.compress(b"ok")), zipped(b"ok", zipfile.ZIP_LZMA)],
    ids=["xz", "xz in a zip", "a zip that uses lzma"],
)
def test_what_this_python_cannot_unpack_is_withheld(tmp_path, monkeypatch, content):
    masking.learn_secrets({"API_TOKEN": "hunter2-hunter2"})
    file = tmp_path / "artifact"
    file.write_bytes(content)
    assert make_safe(file)
    monkeypatch.setitem(sys.modules, "lzma", None)
    monkeypatch.setattr(zipfile, "lzma", None)
    assert not make_safe(file)
