"""The `edge-ctl` commands that send a request to a station's control socket."""

import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from edge_runtime.cli import print_json
from edge_runtime.cli.options import pass_client
from edge_runtime.protocol.messages import Context, Result

if TYPE_CHECKING:
    from edge_runtime.client import Client

log = logging.getLogger(__name__)

ProductOption = Annotated[
    str | None, Option(help="The product whose model to change.", show_default="the running one")
]
CameraOption = Annotated[
    str | None, Option(help="The camera whose model to change.", show_default="all with one model")
]
ByOption = Annotated[str | None, Option(help="Who makes this change, for the audit trail.")]
ReasonOption = Annotated[str | None, Option(help="Why, for the audit trail.")]


def _parse_context(pairs: list[str] | None) -> Context:
    """A value becomes a number only if it reads back the same, so lot 007 stays text."""
    parsed: Context = {}
    for pair in pairs or []:
        key, equals, text = pair.partition("=")
        if not equals:
            raise BadParameter(f"{pair} is not KEY=VALUE, as in lot=A7.")
        parsed[key] = text
        if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", text):
            number = float(text) if "." in text else int(text)
            parsed[key] = number if str(number) == text else text
    return parsed


@pass_client
def print_status(client: "Client") -> None:
    """Print the station's state, model, counts and alarms."""
    print_json(client.status())


@pass_client
def send_trigger(
    client: "Client",
    trigger_id: Annotated[int, Option("--id", min=0, help="The part's number.")] = 0,
    product: Annotated[str | None, Option(help="Fault unless this product is running.")] = None,
    context: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Attach this; repeatable.")
    ] = None,
    serial: Annotated[str | None, Option(help="The part's serial number.")] = None,
) -> None:
    """Inspect one part and print its result. Exit 0 means a result, not a pass."""
    values = _parse_context(context)
    print_json(client.trigger(trigger_id, product, values, serial=serial))


@pass_client
def replay_results(
    client: "Client",
    after: Annotated[int, Option(min=0, help="The last seq that you have.")] = 0,
) -> None:
    """Print the journal's results until caught up. Ranges that it lacks are named on stderr."""
    for item in client.replay(after):
        if isinstance(item, Result):
            print_json(item)
        else:
            log.warning("The journal lacks seq %d to %d.", item.first, item.last)


@pass_client
def select_product(
    client: "Client",
    product: Annotated[str, Argument(help="A product from the station's settings file.")],
    by: ByOption = None,
    reason: ReasonOption = None,
) -> None:
    """Change over to another product, between two parts."""
    print_json(client.select(product, by=by, reason=reason))


@pass_client
def set_context(
    client: "Client",
    pairs: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="None clears the context.")
    ] = None,
) -> None:
    """Set what every result carries from now on, such as the lot."""
    values = _parse_context(pairs)
    print_json(client.set_context(values))


@pass_client
def deploy_model(
    client: "Client",
    model: Annotated[Path, Argument(help="A model directory or file on the station's machine.")],
    product: ProductOption = None,
    shadow: Annotated[
        bool, Option("--shadow", help="Only report where it disagrees with the running model.")
    ] = False,
    camera: CameraOption = None,
    by: ByOption = None,
    reason: ReasonOption = None,
) -> None:
    """Check a model and switch to it between two parts. An invalid one changes nothing."""
    print_json(
        client.deploy(model.absolute(), product, shadow, camera=camera, by=by, reason=reason)
    )


@pass_client
def roll_back_model(
    client: "Client",
    product: ProductOption = None,
    shadow: Annotated[
        bool, Option("--shadow", help="End the shadow model's trial instead.")
    ] = False,
    camera: CameraOption = None,
    by: ByOption = None,
    reason: ReasonOption = None,
) -> None:
    """Go back to the model that ran before the last deploy."""
    print_json(client.rollback(product, shadow, camera=camera, by=by, reason=reason))


@pass_client
def print_history(
    client: "Client",
    seq: Annotated[
        int | None, Option(min=1, help="Only the event that configured this result.")
    ] = None,
) -> None:
    """Print the audit trail: each start, deploy, rollback and changeover, oldest first."""
    for event in client.history(seq):
        print_json(event)


COMMANDS = {
    "status": print_status,
    "trigger": send_trigger,
    "replay": replay_results,
    "select": select_product,
    "context": set_context,
    "deploy": deploy_model,
    "rollback": roll_back_model,
    "history": print_history,
}
