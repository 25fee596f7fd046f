"""`edge-ctl`: each module of commands lists its own in `COMMANDS`, by name."""

from edge_runtime.cli import benchmark, control, create_app, device, monitor, plc, review

app = create_app(
    no_args_is_help=True,
    help="Talk to a station, or prepare a device for one. Data is printed as JSON lines.",
)

for module in (monitor, control, plc, review, device, benchmark):
    for name, function in module.COMMANDS.items():
        app.command(name)(function)
