from fleetps.dense.loads import note_load

_note = note_load
