"""`tokendyno fit` estimates how a model fits on a GPU."""

from typing import Annotated

import typer

from tokendyno.commands.options import JsonOption

MOST_TOKENS = 100_000_000


def fit(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A Hub id, a folder, a GGUF file or synthetic:NAME."),
    ],
    input_len: Annotated[
        int, typer.Option(metavar="N", min=1, max=MOST_TOKENS, help="Tokens in each prompt.")
    ] = 128,
    output_len: Annotated[
        int, typer.Option(metavar="N", min=1, max=MOST_TOKENS, help="Tokens in each answer.")
    ] = 256,
    dtype: Annotated[
        str, typer.Option(metavar="D", help="float32, float16 or bfloat16; auto is 16 bits.")
    ] = "auto",
    quantization: Annotated[
        str | None,
        typer.Option(
            "--quantization",
            "--quant",
            metavar="FORMAT",
            help="Of the weights, such as fp8, nvfp4, awq or Q4_K_M. Default: the model's own.",
        ),
    ] = None,
    kv_cache_dtype: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Such as fp8 or q8_0. Default: that of --dtype."),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="A Hub model's branch, tag or commit.")
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CARD",
            help="Such as H100 or 2xH100, or its memory, such as 32GB or 24GiB. Repeat it to "
            "compare. "
            "Default: this machine's, or else several well-known ones.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say how many requests fit on a card, and how fast it could be.

    It reads only the model's config, and runs nothing.

    \b
    Examples:
      tokendyno fit synthetic:mistral-7b --input-len 500 --output-len 1000
      tokendyno fit HuggingFaceTB/SmolLM2-135M-Instruct --gpu L4 --gpu 8GB --json
      tokendyno fit synthetic:qwen3-30b-a3b --quantization fp8 --kv-cache-dtype fp8 --gpu 2xL40S
    """
    from harness.fit.estimate import fit_model
    from harness.models.resolve import at_revision
    from reports.formats import render_json
    from reports.render.terminal import show
    from reports.views.fit import fit_document

    name = at_revision(model, revision)
    answer = fit_model(name, input_len, output_len, gpu or [], dtype, quantization, kv_cache_dtype)
    if as_json:
        print(render_json(answer), end="")
    else:
        show(fit_document(answer))
