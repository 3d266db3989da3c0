"""Pickles that the first release wrote still load, and new ones have the same names."""

import pickle

import pytest
import torch
from support import ROOT

from fleetps import SparseEmbedding, SparseEmbeddingBag, fleet

PICKLES = ROOT / "tests" / "checkpoints" / "pickles"


def test_released_modules_load_with_their_classes_as_safe_globals():
    with torch.serialization.safe_globals([SparseEmbedding, SparseEmbeddingBag]):
        table, bag = torch.load(PICKLES / "modules.pt", weights_only=True)
    ids = torch.tensor([[5, 7]])
    assert (table(ids).shape, bag(ids).shape) == ((1, 2, 2), (1, 3))


def test_released_roles_and_role_makers_load_and_work():
    role, cloud, given = pickle.loads((PICKLES / "roles.pkl").read_bytes())
    assert role is fleet.Role.SERVER
    assert isinstance(cloud, fleet.PaddleCloudRoleMaker)
    fleet.init(given)  # A server opens no port until `init_server`.
    assert (fleet.is_server(), fleet.server_index(), fleet.worker_num()) == (True, 1, 3)
    assert fleet.server_endpoints() == ["127.0.0.1:1", "127.0.0.1:2"]


@pytest.mark.parametrize(
    "path",
    [
        "cluster.roles.PaddleCloudRoleMaker",
        "cluster.roles.Role",
        "cluster.roles.UserDefinedRoleMaker",
        "serving.mapped_table.MappedTable",
        "serving.table_file.TableFile",
        "worker.embedding.SparseEmbedding",
        "worker.embedding.SparseEmbeddingBag",
        "worker.loads._note",
        "worker.matching.Unmatched",
        "worker.progress.Staleness",
    ],
)
def test_a_name_is_pickled_by_its_released_path(path):
    module, _, name = f"fleetps.{path}".rpartition(".")
    named = f"c{module}\n{name}\n".encode()
    assert pickle.dumps(pickle.loads(named + b"."), 0).startswith(named)
