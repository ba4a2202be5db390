"""The manual's examples run, and its links hold.

A page's `python` and `sh` blocks run in order, in one namespace and one folder. Every `fastproto` command runs, tiny,
in one process on the CPU, on small stand-ins for the files that it reads. A loop's later turns are only parsed, and
other shell commands are left alone.
"""

import argparse
import json
import re
import shlex
from pathlib import Path
from string import Template

import pytest

from fastproto import methods
from fastproto.driver import cli, demo, models, published, recipes
from fastproto.driver.cli import options
from tests.manual_files import WRITERS

ROOT = Path(__file__).parents[1]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
TINY = {"steps": 1, "batch-size": 2, "points": 128, "repeats": 1, "workers": 1, "device": "cpu", "precision": "float32"}
TINY_DEMO = {"ROOM_COUNT": 2, "POINTS": 128, "PRETRAINING_STEPS": 1, "TRAINING_STEPS": 1, "REPEATS": 1}
OUTPUTS = ("output", "json_file", "predictions_file", "preview")
USUAL_RUNS = {
    "runs/encoder": "fastproto pretrain --data S3DIS --dataset s3dis --fold 0 --output runs/encoder",
    "runs/warm": "fastproto train --data S3DIS --encoder-weights runs/encoder --output runs/warm",
}

each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


def statements(script):
    """Yield the words of each simple command."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=";&|>")
        words.whitespace_split = True
        statement = []
        for word in [*words, ";"]:
            if word.strip(";&|>"):
                statement.append(word)
            elif statement:
                yield statement[statement[0] == "do" :]
                statement = []


def commands(script):
    """Yield, for each fastproto command in a script, its arguments on every turn of the loops around it."""
    scopes = [[{}]]
    for words in statements(script):
        if words[:1] == ["for"]:
            scopes.append([scope | {words[1]: value} for scope in scopes[-1] for value in words[3:]])
        elif words == ["done"]:
            scopes.pop()
        elif len(words) == 1 and "=" in words[0]:
            name, _, value = words[0].partition("=")
            scopes[-1] = [scope | {name: Template(value).safe_substitute(scope)} for scope in scopes[-1]]
        elif "fastproto" in words:
            at = words.index("fastproto")
            launcher = [word for word in words[:at] if not re.match(r"\w+=", word)]
            if not launcher or launcher[0] in ("torchrun", "time") or launcher[-1] == "-m":
                yield [[part for word in words[at + 1 :] for part in expanded(word, scope)] for scope in scopes[-1]]


def expanded(word, scope):
    return Template(word).substitute(scope).split() if "$" in word else [word]


def flags_of(parser):
    """Return the flags of each command."""
    (choices,) = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {name: set(child._option_string_actions) for name, child in choices.items()}


@pytest.fixture
def parser(monkeypatch):
    """The real one, but for its look at the disk."""
    with monkeypatch.context() as patch:
        patch.setattr(options, "folder", Path)
        return cli.build_parser()


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "_KNOWN", {})
    for name, value in TINY_DEMO.items():
        monkeypatch.setattr(demo, name, value)
    monkeypatch.chdir(tmp_path)


def parsed(parser, words):
    try:
        return vars(parser.parse_args(words))
    except SystemExit:
        raise AssertionError(f"fastproto {shlex.join(words)}") from None


def inputs_of(arguments):
    written = (*OUTPUTS, "data") if arguments["command"] == "prepare" else OUTPUTS
    values = (value if isinstance(value, list) else [value] for key, value in arguments.items() if key not in written)
    return [path for paths in values for path in paths if isinstance(path, Path)]


def run_shell(script, parser):
    for turns in commands(script):
        arguments, *_ = (parsed(parser, words) for words in turns)
        for path in inputs_of(arguments):
            if not path.exists():
                run_shell(USUAL_RUNS[str(path)], parser) if str(path) in USUAL_RUNS else WRITERS[str(path)](path)
        tiny = [f"--{flag}={value}" for flag, value in TINY.items() if f"--{flag}" in flags_of(parser)[turns[0][0]]]
        assert cli.main([*turns[0], *tiny, "--debug"]) == 0


def run_page(page, parser):
    """Return the names that its Python defines."""
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        code = re.sub(f"(?m)^{block[1]}", "", block[3])
        if block[2] == "python":
            exec(compile("\n" * text.count("\n", 0, block.start(3)) + code, page, "exec"), namespace)
        elif block[2] in ("sh", "bash"):
            run_shell(code, parser)
        else:
            assert not re.search(r"(?m)^(\$ |(fastproto|import|from) [a-z]+\b(?!:))", code), "mark it as sh or python"
    return namespace


@each_page
def test_examples_run(page, parser, workplace):
    run_page(page, parser)


def test_a_method_and_an_encoder_join_the_commands_through_the_documented_tables(parser, workplace, monkeypatch):
    example = run_page(ROOT / "docs/adoption.md", parser)
    networks = models.Networks(example["LocalMax"], example["LocalMaxSegmenter"], 6)
    defaults = recipes.EncoderDefaults("uniform", ("pooled",), "pooled", recipes.ENCODERS["dgcnn"].pretraining)
    monkeypatch.setitem(methods.METHODS, "nearest-mean", (example["NearestMean"], None))
    monkeypatch.setitem(recipes.METHODS, "nearest-mean", "episodic")
    monkeypatch.setitem(models.NETWORKS, "local-max", networks)
    monkeypatch.setitem(recipes.ENCODERS, "local-max", defaults)
    monkeypatch.setattr(options, "folder", Path)
    script = """
    fastproto pretrain --data S3DIS --dataset s3dis --fold 0 --encoder local-max --output encoder
    fastproto train --data S3DIS --encoder-weights encoder --method nearest-mean --set scale=2 --output run
    fastproto evaluate --data S3DIS --checkpoint run --json scores.json
    """
    run_shell(script, cli.build_parser())
    report = json.loads(Path("scores.json").read_text())
    assert (report["encoder"], report["features"], report["options"]) == ("local-max", "pooled", {"scale": 2})


@each_page
def test_commands_in_prose_exist_with_their_flags(page, parser):
    flags = flags_of(parser)
    for command, rest in re.findall(r"`fastproto ([a-z]+)([^`]*)`", FENCE.sub("", page.read_text())):
        assert set(re.findall(r"--[\w-]+", rest)) <= flags[command]


@each_page
def test_relative_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", path.read_text()))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_loops_variables_and_launchers_are_read_as_a_shell_would():
    script = """
    cd fastproto && pip install .  # fastproto nothing
    data="--data S3DIS"
    for fold in 0 1; do
      for way in 1; do A=1 torchrun --nproc-per-node 2 -m fastproto train $data \\
        --output runs/${fold}_$way > log; done
    done
    fastproto doctor | tail
    """
    trainings = [["train", "--data", "S3DIS", "--output", f"runs/{fold}_1"] for fold in (0, 1)]
    assert list(commands(script)) == [trainings, [["doctor"]]]


def test_a_wrong_flag_or_an_unknown_input_fails(parser, workplace):
    line = "fastproto pretrain --dataset s3dis --fold 0 --output run --data "
    with pytest.raises(KeyError, match="Elsewhere"):
        run_shell(line + "Elsewhere", parser)
    with pytest.raises(AssertionError, match="--epochs"):
        run_shell(line + "S3DIS --epochs 3", parser)
