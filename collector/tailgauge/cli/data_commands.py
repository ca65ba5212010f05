"""The commands for retention and backups, and their flags."""

from tailgauge.cli.options import command_group

commands = command_group()
