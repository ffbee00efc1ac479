"""The options that several commands share."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import anyio
import click

from ..core.journal.store import Store
from ..core.journal.stored import StoredRun, read_run
from ..core.layers.cache import Cache, Mode
from ..core.values.budget import Budget
from ..core.values.errors import StoreError, UnknownRunError
from .exits import CommandError

if TYPE_CHECKING:
    from ..stores import SQLStore

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def store_option(*, required: bool = True) -> Callable[[F], F]:
    return click.option(
        "--store",
        metavar="PATH|URL",
        required=required,
        envvar="LOOPWRIGHT_STORE",
        show_envvar=True,
        help="A SQLite file or a postgresql:// URL.",
    )


def _check_folder(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path is not None and not path.parent.is_dir():  # found out before anything is paid for
        raise click.BadParameter(f"There is no folder {path.parent}.")
    return path


json_option = click.option("--json", "json_", is_flag=True, help="Print JSON.")
html_option = click.option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_check_folder,
    help="Write the report to this file.",
)


quiet_option = click.option("--quiet", "-q", is_flag=True, help="Show no progress.")


def with_options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Join several options into one decorator."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


_AMOUNT, _COUNT = click.FloatRange(0, min_open=True), click.IntRange(1)
spending_options = with_options(
    click.option("--max-usd", type=_AMOUNT, metavar="N", help="Budget in dollars."),
    click.option("--max-tokens", type=_COUNT, metavar="N", help="Budget in tokens."),
    click.option("--max-requests", type=_COUNT, metavar="N", help="Budget in model requests."),
    click.option("--max-seconds", type=_AMOUNT, metavar="N", help="Budget in seconds."),
    click.option("--cache", metavar="FOLDER", help="Reuse the model replies that are kept here."),
    click.option(
        "--cache-mode",
        type=click.Choice(get_args(Mode)),
        help="Record what is missing (the default), never ask a model, or record anew.",
    ),
)


def take_spending(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove what `spending_options` gave from a command's settings, and return call options."""
    limits = {
        name: settings.pop(f"max_{name}") for name in ("usd", "tokens", "requests", "seconds")
    }
    folder, mode = settings.pop("cache"), settings.pop("cache_mode")
    if mode is not None and folder is None:
        raise CommandError("--cache-mode needs a folder: add --cache replies.")
    return {
        "budget": Budget(**limits) if any(limits.values()) else None,
        "cache": None if folder is None else Cache(folder, mode or "use"),
    }


def check_store_folder(location: str | None) -> None:
    if location and (path := store_file(location)) and not path.parent.is_dir():
        raise CommandError(f"There is no folder {Path(location).parent} for the store.")


@asynccontextmanager
async def opened_store(location: str | None) -> AsyncIterator[Store | None]:
    if location is None:
        yield None
        return
    from ..stores import open_store

    store = open_store(location)
    try:
        yield store
    finally:
        with anyio.move_on_after(0):  # plain functions are waited for once the result is printed
            await store.aclose()


def store_file(location: str) -> Path | None:
    """Return the path of a SQLite store, and nothing for a database server."""
    from ..stores import SQLiteStore, open_store

    return store.path if isinstance(store := open_store(location), SQLiteStore) else None


def use_store(location: str, action: Callable[[SQLStore], Awaitable[T]]) -> T:
    """Open a store that must already exist, and return what `action` makes of it."""
    from ..stores import open_store

    async def work() -> T:
        async with open_store(location, create=False) as store:
            return await action(store)

    try:
        return asyncio.run(work())
    except StoreError as error:
        if (file := store_file(location)) is None or file.exists():
            raise
        raise CommandError(f"There is no store at {location}.") from error


def stored_run(location: str, run_id: str, *, steps: bool = True) -> StoredRun:
    try:
        return use_store(location, lambda store: read_run(run_id, store=store, steps=steps))
    except UnknownRunError:
        raise CommandError(
            f"There is no run {run_id!r} in {location}. `loopwright runs` lists them."
        ) from None
