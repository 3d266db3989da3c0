"""A shared folder that remembers failed lookups, as NFS does. FUSE stands in for its client."""

from pathlib import Path

import torch

from fleetps import fleet


def test_saves_to_new_folders_succeed_though_each_server_remembers_that_they_were_missing(
    processes,
):
    folder = processes.folder
    (folder / "disk").mkdir()
    (folder / "mount").mkdir()
    mount = 'bindfs -o negative_timeout=60 disk mount && exec "$@"'
    # Each server has its own mount, and so its own memory of lookups.
    processes.prefix = "unshare", "--mount", "sh", "-c", mount, "sh"
    flags = "--checkpoint-dir", folder / "mount"
    fleet.init(servers=processes.serve(3, *flags))
    table = torch.nn.Embedding(100, 2, sparse=True)
    optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), lr=1))
    ids = torch.arange(100)
    for number in range(10):
        optimizer.minimize(table(ids).sum())
        for server in processes.started[1:3]:
            assert not Path(f"/proc/{server.pid}/root{folder}/mount/new{number}").exists()
        fleet.save_persistables(f"new{number}/checkpoint")
    saved = table(ids).detach()
    optimizer.minimize(table(ids).sum())
    fleet.load_model("new9/checkpoint")
    assert torch.equal(table(ids), saved)
    assert len(list(folder.glob("disk/*/checkpoint/manifest.json"))) == 10
