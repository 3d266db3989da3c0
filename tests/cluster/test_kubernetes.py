"""The manifests against Kubernetes' own API server. No node is there, so no pod runs."""

import json
import secrets

import pytest
from support import ROOT, free_port, wait_until

MANIFESTS = ROOT / "deploy/kubernetes.yaml"


@pytest.fixture
def kubectl(processes):
    store, peer, port, token = free_port(), free_port(), free_port(), secrets.token_hex()
    store = f"http://127.0.0.1:{store}"
    urls = f"--listen-client-urls={store}", f"--advertise-client-urls={store}"
    processes.run("etcd", *urls, f"--listen-peer-urls=http://127.0.0.1:{peer}")
    processes.run("openssl", "genrsa", "-out", "accounts.key", 2048).finish()
    (processes.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = processes.run(
        "kube-apiserver", f"--etcd-servers={store}", "--cert-dir=certificates",
        "--bind-address=127.0.0.1", f"--secure-port={port}", "--advertise-address=10.200.0.1",
        "--token-auth-file=tokens.csv", "--service-cluster-ip-range=10.201.0.0/24",
        "--service-account-key-file=accounts.key", "--service-account-issuer=test",
        "--service-account-signing-key-file=accounts.key", "--endpoint-reconciler-type=none",
    )  # fmt: skip
    flags = f"--server=https://127.0.0.1:{port}", f"--token={token}", "--insecure-skip-tls-verify"

    def run(*arguments):
        return processes.run("kubectl", *flags, *arguments, HOME=processes.folder)

    def is_ready():
        assert server.poll() is None, server.output
        return run("get", "namespace", "default").wait() == 0

    wait_until(is_ready, "the API server answers")
    return run


def test_the_api_server_takes_the_manifests_and_refuses_a_wrong_one(kubectl, processes):
    (processes.folder / "secret").write_text(secrets.token_hex(32))
    kubectl("create", "secret", "generic", "fleetps", "--from-file=FLEETPS_SECRET=secret").finish()
    kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", MANIFESTS).finish()
    kept = json.loads(kubectl("get", "-f", MANIFESTS, "-o", "json").finish())["items"]
    kinds = ["PersistentVolumeClaim", "Service", "StatefulSet", "Job"]
    assert [item["kind"] for item in kept] == kinds

    wrong = MANIFESTS.read_text().replace("backoffLimit", "backOffLimit")
    (processes.folder / "wrong.yaml").write_text(wrong)
    refusal = kubectl("apply", "--validate=strict", "-f", "wrong.yaml").finish(succeeds=False)
    assert 'unknown field "spec.backOffLimit"' in refusal
