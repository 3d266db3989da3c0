from fleetps.training.progress import Staleness as Staleness
