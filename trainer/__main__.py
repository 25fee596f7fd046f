"""Lets `torchrun -m trainer fit ...` start the command."""

from trainer.cli import app

app(prog_name="trainer")
