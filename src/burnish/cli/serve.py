"""`burnish serve`."""

from typing import Annotated, Any

import typer

import burnish
from burnish.cli.common import given_options, handle_errors
from burnish.config.serialization import parse_yaml

Many = list[str] | None


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def serve(
    context: typer.Context,
    dir: Annotated[str, typer.Option("--dir", metavar="DIR", help="The data folder.")],
    model: Annotated[Many, _option("NAME=MODEL", "A Hub id or folder that jobs may train.")] = None,
    dataset: Annotated[Many, _option("NAME=DATA", "Data for jobs, written as in a recipe.")] = None,
    reward: Annotated[Many, _option("NAME=REWARD", "A reward, written as in a recipe.")] = None,
    environment: Annotated[Many, _option("NAME=CLASS", "An environment, as in a recipe.")] = None,
    tool: Annotated[Many, _option("NAME=TOOL", "A function or MCP server, as in a recipe.")] = None,
    agent: Annotated[Many, _option("NAME=AGENT", "An agent, written as in a recipe.")] = None,
    port: Annotated[int | None, _option("N", "Default: 8000. 0 takes a free one.")] = None,
    host: Annotated[str | None, _option("ADDRESS", "Default: 127.0.0.1. Others need keys.")] = None,
    keys: Annotated[
        str | None, _option("FILE", "Lines of NAME=KEY. Default: BURNISH_API_KEYS.")
    ] = None,
    allowed_host: Annotated[Many, _option("NAME", "Another name by which clients call.")] = None,
    max_body: Annotated[str | None, _option("SIZE", "Of a request. Default: 1MiB.")] = None,
    max_upload: Annotated[str | None, _option("SIZE", "Of a dataset. Default: 1GiB.")] = None,
    quota: Annotated[
        str | None, _option("SIZE", "Disk space for each key. Default: a part of what is free.")
    ] = None,
    max_queue: Annotated[int | None, _option("N", "Jobs that may wait. Default: 1000.")] = None,
    max_running: Annotated[int | None, _option("N", "Default: as many as fit.")] = None,
    threads: Annotated[int | None, _option("N", "Of each job. Default: up to 8.")] = None,
    memory: Annotated[str | None, _option("SIZE", "For all jobs. Default: the host's.")] = None,
    retries: Annotated[int | None, _option("N", "After a job's crash. Default: 3.")] = None,
    time_limit: Annotated[float | None, _option("SECONDS", "The most for any job.")] = None,
    plan_timeout: Annotated[
        float | None, _option("SECONDS", "For checking a submission. Default: 600.")
    ] = None,
    nice: Annotated[int | None, _option("N", "Jobs' niceness. Default: 5.")] = None,
    tinker_clients: Annotated[int | None, _option("N", "For each key. Default: 16.")] = None,
    tinker_timeout: Annotated[
        float | None, _option("SECONDS", "Until a silent session is freed. Default: 300.")
    ] = None,
    tinker_precision: Annotated[str | None, _option("NAME", "auto, fp32, bf16 or fp16.")] = None,
) -> None:
    """Run the job server, with a web page and the APIs of Tinker, NeMo and Llama Stack."""
    with handle_errors("Stopped. Jobs resume from their last checkpoints at the next start."):
        offered = {"dataset": dataset, "reward": reward, "environment": environment}
        offered |= {"tool": tool, "agent": agent}
        settings = given_options(context, "dir", "model", "allowed_host", *offered)
        settings |= {"allowed_hosts": allowed_host} if allowed_host else {}
        settings |= {f"{option}s": _named(entries, option) for option, entries in offered.items()}
        burnish.serve(dir, _named(model, "model"), **settings)


def _named(entries: Many, option: str) -> dict[str, Any]:
    """Parse NAME=VALUE entries. A value in braces is a YAML mapping."""
    named: dict[str, Any] = {}
    for entry in entries or ():
        name, _, value = entry.partition("=")
        if not name or not value:
            raise burnish.InputError(f"--{option} {entry}: write it as NAME={option.upper()}.")
        if name in named:
            raise burnish.InputError(f"--{option}: the name {name} is given twice.")
        named[name] = parse_yaml(value, f"--{option} {name}") if value[0] == "{" else value
    return named
