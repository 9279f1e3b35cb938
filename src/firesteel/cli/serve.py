"""`firesteel serve`: build kernels for other processes and machines."""

import os
import sys
from contextlib import suppress

import click

from firesteel.build.cores import usable_cores
from firesteel.build.server.limits import ServerLimits
from firesteel.cli import BadInput
from firesteel.cli.output import json_option, print_json, print_rows
from firesteel.driver.platforms import obstacle_in_platform, refuse

_DEFAULTS = ServerLimits(workers=1)
_FILE = click.Path(exists=True, dir_okay=False)
_COUNT, _SECONDS = click.IntRange(1), click.FloatRange(0, 86_400, min_open=True)


@click.command("serve", context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="The address to listen on. Any but loopback needs a token.")
@click.option("--port", default=7878, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option("--workers", type=_COUNT, help="The most worker processes; by default one for each core.")
@click.option("--queue", default=_DEFAULTS.queue, type=_COUNT, help="The most jobs waiting or running.")
@click.option("--seconds", default=_DEFAULTS.seconds, type=_SECONDS, help="The longest that a request may take.")
@click.option("--certificate", type=_FILE, help="Serve TLS with this PEM certificate chain.")
@click.option("--key", type=_FILE, help="Its private key, unless the same file holds it.")
@json_option
def command(
    host: str,
    port: int,
    workers: int | None,
    queue: int,
    seconds: float,
    certificate: str | None,
    key: str | None,
    as_json: bool,
) -> None:
    """Run a compile server, so that a team builds each kernel once.

    Clients set FIRESTEEL_SERVER to its address. If FIRESTEEL_SERVER_TOKEN is set here, they need the same token.

    \b
    Examples:
      firesteel serve
      FIRESTEEL_SERVER_TOKEN=... firesteel serve --host 0.0.0.0 --certificate cert.pem --key key.pem
    """
    refuse(obstacle_in_platform())
    from firesteel.build import cache
    from firesteel.build.server.listening import is_loopback, listen

    try:
        import uvicorn

        from firesteel.build.server.app import application
    except ModuleNotFoundError as error:
        raise click.ClickException(f'The server needs {error.name}: pip install "firesteel[server]"') from None
    if key and not certificate:
        raise BadInput("--key needs --certificate.")
    token = os.environ.pop("FIRESTEEL_SERVER_TOKEN", "").strip()  # workers have no need to inherit it
    limits = ServerLimits(workers or usable_cores(), queue, seconds)
    config = uvicorn.Config(
        application(limits, token),
        ssl_certfile=certificate,
        ssl_keyfile=key,
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=5,
    )
    try:
        config.load()
    except OSError as error:
        raise BadInput(f"Could not use {certificate} and its key for TLS: {error}") from None
    try:
        cache.limit_bytes()
        listener = listen(host, port, token)
    except ValueError as error:
        raise BadInput(str(error)) from None
    except OSError as error:
        raise BadInput(f"Could not listen on {host}, port {port}: {error.strerror}") from None
    if not certificate and not is_loopback(host):
        click.echo("Warning: without --certificate, the network can read the token and change the code.", err=True)
    name = f"[{host}]" if ":" in host else host
    url = f"{'https' if certificate else 'http'}://{name}:{listener.getsockname()[1]}"
    if as_json:
        print_json({"url": url, "workers": limits.workers, "cache": cache.directory()})
    else:
        print_rows([("url", url), ("workers", limits.workers), ("cache", cache.directory())])
    sys.stdout.flush()
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
