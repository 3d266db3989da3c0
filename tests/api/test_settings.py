"""Strategies, role makers and launch variables."""

import copy
import dataclasses

import internals
import pytest
import torch

from fleetps import ConfigurationError, fleet

PADDLE = {
    "TRAINING_ROLE": "TRAINER",
    "PADDLE_PSERVERS_IP_PORT_LIST": "127.0.0.1:7001,127.0.0.1:7002",
    "PADDLE_TRAINERS_NUM": "3",
    "PADDLE_TRAINER_ID": "2",
}
PSERVER = PADDLE | {"TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.0.1", "PADDLE_PORT": "7002"}


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_paddles_fields_are_views_of_the_mode():
    strategy, config = fleet.DistributedStrategy(), fleet.DistributeTranspilerConfig()
    assert dataclasses.is_dataclass(strategy)
    assert (strategy.mode, strategy.a_sync, config.mode) == ("async", True, "sync")
    config.sync_mode = strategy.a_sync = False
    assert (strategy.mode, config.mode) == ("sync", "async")
    strategy.a_sync_configs = {"k_steps": 8}
    strategy.a_sync = config.geo_sgd_mode = True
    assert (strategy.mode, config.mode, config.geo_sgd_need_push_nums) == ("geo", "geo", 100)


@pytest.mark.parametrize(("field", "value"), [("a_sync", False), ("sync_mode", True)])
def test_k_steps_without_a_sync_is_refused_as_in_paddle(field, value):
    strategy, sgd = (
        fleet.DistributedStrategy(),
        torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]),
    )
    setattr(strategy, field, value)
    strategy.a_sync_configs = {"k_steps": 100}
    assert (strategy.a_sync, strategy.a_sync_configs["k_steps"]) == (False, 100)
    with pytest.raises(ConfigurationError, match=r"k_steps=100 .*a_sync is False"):
        fleet.distributed_optimizer(sgd, strategy)
    for name, mended, mode in [
        ("a_sync", False, "sync"),
        ("a_sync_configs", {"k_steps": 0}, "sync"),
        ("mode", "sync", "sync"),
        ("a_sync", True, "geo"),
    ]:
        other = copy.copy(strategy)
        setattr(other, name, mended)
        fleet.init(strategy=other)
        assert other.mode == mode


def test_paddles_settings_for_other_hardware_are_said_to_have_no_effect(caplog):
    strategy = fleet.DistributedStrategy(a_sync=False)
    strategy.a_sync_configs = {"use_ps_gpu": 1, "heter_worker_device_guard": "gpu"}
    assert (strategy.mode, strategy.a_sync_configs["use_ps_gpu"]) == ("sync", 1)
    assert caplog.text.count("has no effect") == 2


def test_role_makers_take_paddles_arguments(processes):
    fleet.PaddleCloudRoleMaker(is_collective=False, init_gloo=True, path="gloo")
    place = {"current_id": 1, "server_endpoints": processes.serve()}
    with pytest.raises(ConfigurationError, match="worker_num or worker_endpoints"):
        fleet.UserDefinedRoleMaker(**place)
    workers = ["127.0.0.1:6003", "127.0.0.1:6004"]
    fleet.init(fleet.UserDefinedRoleMaker(False, True, worker_endpoints=workers, **place))
    fleet.init_worker()
    assert (fleet.worker_index(), fleet.worker_num()) == (1, 2)


def test_paddles_tuning_is_accepted_merged_and_said_once_to_have_no_effect(caplog):
    strategy, config = fleet.DistributedStrategy(), fleet.DistributeTranspilerConfig()
    for size in (4, 8):
        strategy.a_sync_configs = {"send_queue_size": size}
        config.min_block_size = size
    strategy.a_sync_configs = {"k_steps": 0}
    assert (strategy.a_sync_configs["send_queue_size"], strategy.mode) == (8, "async")
    assert caplog.text.count("has no effect") == 2


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("max_pendng", 1, "Did you mean 'max_pending'"),
        ("a_sync_configs", {"kstep": 1}, "Did you mean 'k_steps'"),
        ("max_pending", -1, "from 0 to 64"),
        ("timeout_s", float("inf"), "positive, finite"),
        ("on_nonfinite", "ignore", "'raise' or 'skip'"),
        ("a_sync", "False", "True or False"),
    ],
)
def test_a_bad_field_is_refused_when_it_is_set(field, value, cause):
    with pytest.raises(ConfigurationError, match=cause):
        setattr(fleet.DistributedStrategy(), field, value)
    with pytest.raises(ConfigurationError, match=cause):
        fleet.DistributedStrategy(**{field: value})


def test_the_default_timeout_comes_from_either_variable(monkeypatch):
    assert fleet.DistributedStrategy().timeout_s == 180
    monkeypatch.setenv("FLAGS_rpc_deadline", "3000000")
    assert fleet.DistributedStrategy().timeout_s == 3000
    monkeypatch.setenv("FLEETPS_TIMEOUT_S", "2.5")
    assert fleet.DistributedStrategy().timeout_s == 2.5


def test_collective_training_points_to_ddp():
    with pytest.raises(ConfigurationError, match="DistributedDataParallel"):
        fleet.init(is_collective=True)


def test_role_queries_contact_nothing(monkeypatch):
    set_variables(monkeypatch, PADDLE)
    assert (fleet.worker_index(), fleet.worker_num(), fleet.server_num()) == (2, 3, 2)
    assert (fleet.is_worker(), fleet.is_server(), fleet.is_first_worker()) == (True, False, False)
    assert not internals.has_job()


def test_a_server_finds_its_index_by_either_form_of_paddles_list(monkeypatch):
    set_variables(monkeypatch, PSERVER)
    assert (fleet.is_server(), fleet.server_index(), fleet.is_first_worker()) == (True, 1, False)
    hosts = {"PADDLE_PSERVERS": "127.0.0.2, 127.0.0.3,127.0.0.1"}
    set_variables(monkeypatch, hosts | {"PADDLE_PSERVERS_IP_PORT_LIST": "", "PADDLE_PORT": ""})
    fleet.init(fleet.PaddleCloudRoleMaker())
    assert fleet.server_endpoints()[fleet.server_index()] == "127.0.0.1:6174"


def test_a_user_defined_role_maker_joins_standalone_servers(processes):
    endpoints = processes.serve(2)
    fleet.init(fleet.UserDefinedRoleMaker(current_id=1, worker_num=2, server_endpoints=endpoints))
    fleet.init_worker()
    assert (fleet.worker_index(), fleet.server_endpoints()) == (1, endpoints)
    with pytest.raises(ConfigurationError, match="has begun as"):
        fleet.init(servers=1)
    with pytest.raises(ConfigurationError, match="cannot serve"):
        fleet.run_server()


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"FLEETPS_ENDPOINTS": "localhost"}, "FLEETPS_ENDPOINTS has 'localhost', which is not"),
        ({"FLEETPS_ENDPOINTS": "127.0.0.1:70000"}, "FLEETPS_ENDPOINTS.*out of range"),
        ({"FLEETPS_ENDPOINTS": "127.0.0.1:1;127.0.0.1:2"}, "not an endpoint"),
        ({"FLEETPS_ENDPOINTS": "127.0.0.1:1, 127.0.0.1:1"}, "lists 127.0.0.1:1 twice"),
        ({"FLEETPS_SERVERS": "two"}, "FLEETPS_SERVERS is 'two'"),
        ({"FLEETPS_SERVERS": "0"}, "FLEETPS_SERVERS is 0"),
        ({"FLEETPS_TIMEOUT_S": "soon"}, "FLEETPS_TIMEOUT_S is 'soon'"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2"),
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "FLEETPS_ENDPOINTS"),
        (PADDLE | {"TRAINING_ROLE": "WORKER"}, "TRAINING_ROLE is 'WORKER'"),
        (PADDLE | {"PADDLE_TRAINER_ID": "3"}, "PADDLE_TRAINER_ID is 3"),
        (PADDLE | {"PADDLE_TRAINERS_NUM": ""}, "PADDLE_TRAINERS_NUM is not set"),
        (PSERVER | {"PADDLE_PORT": "7003"}, "127.0.0.1:7003, which PADDLE_PSERVERS_IP_PORT_LIST"),
    ],
)
def test_a_malformed_variable_is_named(monkeypatch, variables, cause):
    set_variables(monkeypatch, variables)
    with pytest.raises(ConfigurationError, match=cause):
        fleet.init()
