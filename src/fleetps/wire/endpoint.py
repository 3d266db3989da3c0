from fleetps.transport.endpoint import Endpoint as Endpoint
