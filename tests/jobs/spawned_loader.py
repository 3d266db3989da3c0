"""Worker 1 of 2, with a spawned DataLoader whose dataset asks for its place."""

import sys

from torch.utils.data import DataLoader, IterableDataset

from fleetps import fleet

ROLE = fleet.UserDefinedRoleMaker(current_id=1, worker_num=2, server_endpoints=sys.argv[1])
fleet.init(ROLE)


class Places(IterableDataset):
    def __iter__(self):
        yield fleet.worker_index(), fleet.worker_num()
        fleet.init(ROLE)


if __name__ == "__main__":
    print(*DataLoader(Places(), batch_size=None, num_workers=1, multiprocessing_context="spawn"))
    fleet.stop_worker()
