"""Users' pickles of exported models may name `TableFile` by this path."""

from fleetps.formats.export import TableFile as TableFile
