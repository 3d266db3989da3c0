"""How each contender is started."""

import sys
import time
from pathlib import Path

import peers
from arena import Team, player

# Dense inputs alone cannot get the loss below about 0.64, and nothing at all leaves it at 0.69.
_FROM_IDS, _FROM_DENSE = 0.58, 0.68
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}


def floor(name: str, workers: int) -> Team:
    team = Team(name, _FROM_DENSE)
    for rank in range(workers):
        team.seat(player("floor"), rank, workers)
    return team


def ours(name: str, workers: int, *flags: str, **variables: str) -> Team:
    team = Team(name, _FROM_IDS)
    variables["FLEETPS_ENDPOINTS"] = team.serve()
    for rank in range(workers):
        team.seat(player("ours", *flags), rank, workers, **variables)
    return team


def plain(name: str, workers: int, *flags: str, servers: int = 1, **variables: str) -> Team:
    team = Team(name, _FROM_IDS)
    variables["FLEETPS_ENDPOINTS"] = ",".join(team.serve() for _ in range(servers))
    for rank in range(workers):
        team.seat(player("plain", *flags), rank, workers, **variables)
    return team


def torch_rpc(name: str, workers: int) -> Team:
    team, command = Team(name, _FROM_IDS), player("torch_rpc", python=peers.python("rpc"))
    team.server = team.start(command, _LOOPBACK | {"RANK": workers, "WORLD_SIZE": workers})
    for rank in range(workers):
        team.seat(command, rank, workers, **_LOOPBACK)
    return team


def torchrec(name: str, workers: int) -> Team:
    team, command = Team(name, _FROM_IDS), player("torchrec_dmp", python=peers.python("torchrec"))
    for rank in range(workers):
        team.seat(command, rank, workers, **_LOOPBACK)
    return team


def paddle(name: str, workers: int) -> Team:
    """Its trainers listen on all interfaces, so it runs where loopback is the only one."""
    team, command = Team(name, _FROM_IDS), player("paddle_fleet", python=peers.python("paddle"))
    ports = range(6175, 6175 + workers)
    common = {
        "PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:6174",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(f"127.0.0.1:{port}" for port in ports),
        "PADDLE_TRAINERS_NUM": workers,
        "PADDLE_WITH_GLOO": 0,
        "POD_IP": "127.0.0.1",
        "CPU_NUM": 1,
        "FLAGS_enable_pir_api": 0,
        "MKL_DEBUG_CPU_TYPE": 5,  # Or its old MKL takes a slow path on AMD.
    }
    script = 'ip link set lo up && touch isolated && exec "$@"'
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh"]
    role = {"TRAINING_ROLE": "PSERVER", "PADDLE_TRAINER_ID": 0, "PADDLE_PORT": 6174}
    team.server = team.start([*isolate, *command], common | role)
    while team.server.poll() is None and not Path(team.folder.name, "isolated").exists():
        time.sleep(0.01)
    enter = ["nsenter", f"--target={team.server.pid}", "--user", "--net", "--preserve-credentials"]
    for rank, port in enumerate(ports):
        role = {"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": rank, "PADDLE_PORT": port}
        team.seat([*enter, *command], rank, workers, **common | role)
    return team


def table_alone(name: str, kind: str, *arguments: object) -> Team:
    team, python = Team(name, -0.1), peers.python(kind) if kind == "fbgemm" else sys.executable
    team.seat(player("table_alone", kind, *arguments, python=python), 0, 1)
    return team


def light(name: str, workers: int, *flags: str, **variables: str) -> Team:
    team = Team(name, -0.02)
    team.seat(player("light", workers), 0, 1, FLEETPS_ENDPOINTS=team.serve(*flags), **variables)
    return team


def many_tables(name: str, tables: int) -> Team:
    team = Team(name, -0.002)
    team.seat(player("many_tables", tables), 0, 1, FLEETPS_ENDPOINTS=team.serve())
    return team


def bare_echo(name: str) -> Team:
    team = Team(name, -1)
    team.seat(player("empty", "bare"), 0, 1, ECHO=team.listen(player("large_dense", "echo")))
    return team


def empty_steps(name: str) -> Team:
    team = Team(name, -1)
    team.seat(player("empty", "fleetps"), 0, 1, FLEETPS_ENDPOINTS=team.serve())
    return team


def grown(name: str, rows: int) -> Team:
    team = Team(name, -0.0005)
    team.seat(player("grown", rows), 0, 1, FLEETPS_ENDPOINTS=team.serve())
    return team


def bare_dense(name: str) -> Team:
    team = Team(name, -0.002)
    team.seat(player("large_dense", "bare"), 0, 1, ECHO=team.listen(player("large_dense", "echo")))
    return team


def large_dense(name: str, **variables: str) -> Team:
    team = Team(name, -0.002)
    team.seat(player("large_dense", "fleetps"), 0, 1, FLEETPS_ENDPOINTS=team.serve(), **variables)
    return team


def deep(name: str, when: str, **variables: str) -> Team:
    team = Team(name, -0.01)
    team.seat(player("deep", when), 0, 1, FLEETPS_ENDPOINTS=team.serve(), **variables)
    return team
