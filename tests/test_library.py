"""The library's smallest parts: messages, progress lines and stored JSON."""

import re
import types

import pytest
import tqdm

from clipstudy import cli, files


def test_a_list_in_a_message_drops_duplicates_before_it_counts():
    assert cli.listed("abab") == "a, b"
    assert cli.listed(iter("aabbcdefgg"), most=3) == "a, b, c and 4 more"


def test_json_of_a_newer_format_is_refused_and_a_missing_file_can_be_allowed(tmp_path):
    path = tmp_path / "plan.json"
    assert files.read_json_if_exists(path) == {}
    files.write_json(path, {"runs": []}, version=2)
    assert files.read_json(path, version=2) == {"format": 2, "runs": []}
    assert files.read_json(path, version=3)["format"] == 2
    for read in (files.read_json, files.read_json_if_exists):
        with pytest.raises(cli.UserError, match="a newer clipstudy wrote it"):
            read(path)
    for text in ("{", "[]", "{}"):
        path.write_text(text)
        with pytest.raises(cli.UserError, match="is damaged"):
            files.read_json_if_exists(path)


@pytest.mark.parametrize("sized", [True, False])
def test_under_make_progress_is_whole_lines_twice_a_second_after_two_seconds(sized, monkeypatch, capsys):
    clock = types.SimpleNamespace(now=1000.0)
    monkeypatch.setattr(tqdm.std, "time", lambda: clock.now)
    monkeypatch.setenv("CLIPSTUDY_PROGRESS", "1")

    def work(steps):
        for _ in cli.progress(range(steps) if sized else iter(range(steps)), "reading", delay=0, leave=True):
            clock.now += 0.125
            cli.say("a message")
        return capsys.readouterr().err

    assert work(15) == ""
    lines = work(40).split("\n")
    assert lines.pop() == ""
    assert [int(re.search(r"(\d+)(/40|it) ", line)[1]) for line in lines] == [16, 20, 24, 28, 32, 36, 40]
    assert all(line.startswith("progress: reading: ") and "\r" not in line for line in lines)
    if sized:
        assert lines[1].startswith("progress: reading: 50% 20/40 [00:02<00:02,")


def test_a_value_may_start_with_a_minus_and_a_digit():
    parser = cli.new_parser("")
    parser.add_subparsers().add_parser("domains").add_argument("--natural")
    assert parser.parse_args(["domains", "--natural", "-90%"]).natural == "-90%"
