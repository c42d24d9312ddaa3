"""Every page of the manual agrees with the code. test_guides.py also runs the guides."""

import json
import pkgutil
import re
from pathlib import Path

import pytest
import typer

import burnish
from burnish.analysis.sweeps.grid import load_grid
from burnish.cli import eval
from burnish.cli.app import app
from burnish.client.settings import load_settings
from burnish.config.methods import METHODS
from burnish.config.serialization import parse_yaml
from burnish.config.study import load_study
from burnish.config.task_loader import load_engine, load_tasks
from tests.helpers import manual

CLI = typer.main.get_command(app)
SOME_RECIPE = burnish.bundled_file("quickstart").text
# What a page may name without showing it.
STAND_INS = {
    "RECIPE": SOME_RECIPE,
    "recipe.yaml": SOME_RECIPE,
    **{path.name: path.read_text() for path in manual.ROOT.glob("examples/sql_agent/*.yaml")},
    "capitals.yaml": "{data: capitals.csv, reward: exact}",
    "rates.yaml": "{recipe: quickstart, arms: {usual: null}}",
}
OTHER_TOOLS = ("docs/migrating.md", "docs/trl-and-verl.md")
# Paths outside `burnish.__all__` that users were given, which must keep working.
DEEP_PATHS = [
    "burnish.analysis.studies.read_study",
    "burnish.client.ServerError",
    "burnish.evaluation.api.read_evaluation",
]


def pages_with(find):
    """Run a test for each page on which `find` finds something to check."""
    pages = [page for page in manual.PAGES if any(find(page))]
    assert pages
    return pytest.mark.parametrize("page", pages)


def blocks_in(language):
    """Run a test for each code block of the language."""
    cases = [
        pytest.param(page, block, id=f"{page}-{number}")
        for page in manual.PAGES
        for number, block in enumerate(manual.blocks(page), start=1)
        if block.language == language
    ]
    assert cases
    return pytest.mark.parametrize(("page", "block"), cases)


def commands_in_text(page):
    return [span for span in manual.code_spans(page) if span.startswith("burnish ")]


def python_paths(page):
    """The dotted names under `burnish` in a page's text and Python blocks."""
    code = [block.text for block in manual.blocks(page) if block.language == "python"]
    text = "\n".join([*manual.code_spans(page), *code])
    paths = re.findall(r"(?<![\w./-])burnish(?:\.\w+)+", text)
    for module, names in re.findall(r"from (burnish[\w.]*) import ([\w, ]+)", text):
        paths += [f"{module}.{name.split()[0]}" for name in names.split(",")]
    return [path for path in paths if not re.search(r"\.(json|yaml|db|log)$", path)]


def settings_in_text(page):
    """The migration tables name other tools' settings too, and are made from our schema."""
    sections = "|".join(burnish.Recipe.model_fields)
    for span in manual.code_spans(page) if page not in OTHER_TOOLS else ():
        key = re.match(rf"(?:{sections})\.[a-z_]+\b", span)
        if key and not re.match(r"\S+\.(safetensors|jsonl?|tar|py|csv)\b|\S+\.N\b", span):
            yield key[0]


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    """A working folder with the files that the page shows."""
    monkeypatch.chdir(tmp_path)
    shown = {block.file: block.text for block in manual.blocks(page) if block.file}
    for name, text in (STAND_INS | shown).items():
        Path(name).write_text(text)
    for block in manual.blocks(page):
        for name in re.findall(r"\$\{env\.(\w+)\}", block.text):
            monkeypatch.setenv(name, "set-by-the-reader")


def command_of(arguments):
    """The command that the first words name, and the words after them."""
    command = CLI
    while hasattr(command, "commands") and arguments and arguments[0].isalpha():
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def check_command(arguments):
    command, rest = command_of(arguments)
    if "--help" in rest or "--version" in rest:
        return
    given = command.make_context(command.name, list(rest)).params
    overrides = given.get("overrides") or ()
    if arguments[0] in ("train", "plan"):
        # A pattern stands for a folder that an earlier command wrote.
        burnish.load_recipe(given["recipe"].rpartition("*/")[2], overrides)
    elif arguments[:2] == ["jobs", "submit"] and given["file"] in (*STAND_INS, "sft", "grpo"):
        burnish.load_recipe(given["file"], overrides)
    elif arguments[0] == "sweep":
        load_grid(given["recipe"], overrides, given["metric"], given["workers"])
    elif arguments[0] == "study":
        load_study(given["study"], overrides)
    elif arguments[0] == "eval":
        settings, engine = eval.split_overrides(overrides)
        eval.tasks_with(given["task"], settings)
        load_engine(engine)
    elif arguments[0] == "recipes" and given["name"]:
        Path(f"{given['name']}.yaml").write_text(burnish.bundled_file(given["name"]).text)


def check_yaml(settings):
    """A part of a recipe is completed from one that it can belong to."""
    if "customizer_url" in settings:
        Path("client.yaml").write_text(json.dumps(settings))
        load_settings("client.yaml", {})
    elif "hyperparameters" in settings:
        Path("job.json").write_text(json.dumps(settings))
        burnish.import_config("job.json")
    elif "arms" in settings:
        load_study(settings)
    elif isinstance(settings.get("data"), str):
        load_tasks({"name": "shown", **settings})
    else:
        is_rl = METHODS[settings.get("method", {}).get("name", "grpo")].row_kind == "prompts"
        base = parse_yaml(burnish.bundled_file("grpo" if is_rl else "sft").text, "base")
        base["model"] |= settings.get("model", {})
        burnish.load_recipe(base | settings | {"model": base["model"]})


@pages_with(manual.links)
def test_links_lead_somewhere(page):
    for link in manual.links(page):
        name, _, anchor = link.partition("#")
        target = ((manual.ROOT / page).parent / name).resolve() if name else manual.ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in manual.links("README.md")}
    assert {*manual.PAGES} - linked == {"README.md"}


@pages_with(manual.blocks)
def test_commands_parse_and_their_settings_load(page, folder):
    for block in manual.blocks(page):
        assert block.language, f"Name the language of: {block.text}"
        for line in block.lines:
            if arguments := manual.burnish_arguments(line):
                # What a cluster's variables hold is a number.
                check_command([re.sub(r"\$[A-Z_]+", "8", word) for word in arguments])


@pages_with(commands_in_text)
def test_commands_in_the_text_exist(page):
    for span in commands_in_text(page):
        command, rest = command_of(span.split()[1:])
        known = {flag for own in command.params for flag in (*own.opts, *own.secondary_opts)}
        assert {word for word in rest if word.startswith("--")} <= {*known, "--help"}, span


@blocks_in("yaml")
def test_yaml_blocks_load(page, block, folder):
    check_yaml(parse_yaml(block.text, page))


def test_a_yaml_block_whose_keys_are_all_misspelled_does_not_pass():
    with pytest.raises(burnish.InputError, match="optimiser"):
        check_yaml({"optimiser": {"lr": 1e-5}})


@blocks_in("python")
def test_python_blocks_compile_and_use_public_names(page, block):
    compile(block.text, page, "exec")
    assert {*re.findall(r"(?<!from )\bburnish\.(\w+)", block.text)} <= {*burnish.__all__}


@pytest.mark.parametrize("path", sorted({*DEEP_PATHS}.union(*map(python_paths, manual.PAGES))))
def test_python_paths_can_be_imported(path):
    assert pkgutil.resolve_name(path)


@pages_with(settings_in_text)
def test_settings_in_the_text_exist(page):
    keys = {*manual.code_spans("docs/settings.md")}
    keys |= {key.rpartition(".")[0] for key in keys}
    assert {*settings_in_text(page)} <= keys
