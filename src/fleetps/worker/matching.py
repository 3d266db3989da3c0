from fleetps.formats.matching import Unmatched as Unmatched
