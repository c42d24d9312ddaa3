"""`burnish export`."""

from typing import Annotated

import typer

import burnish
from burnish.cli.common import TrustRemoteCode, given_options, handle_errors


def export(
    context: typer.Context,
    run: Annotated[str, typer.Argument(help="A run, a checkpoint or a model folder.")],
    to: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    merge: Annotated[bool, typer.Option("--merge", help="Add the adapter into its base.")] = False,
    quantize: Annotated[
        str | None, typer.Option(metavar="int8|int4", help="Merge, and quantize the weights.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="fp32|bf16|fp16", help="Default: the smallest that loses nothing."),
    ] = None,
    gguf: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="Merge, and write GGUF for llama.cpp and Ollama: f16, bf16, q8_0 or q4_0, or with "
            "llama-quantize a K-quant such as q4_k_m.",
        ),
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also upload to this Hub repository.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Allow a public repository.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a run's model to share or serve, with a model card, and check it."""
    with handle_errors():
        result = burnish.export(**given_options(context))
    print(result.summary())
