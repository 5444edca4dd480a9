"""Parsing of cluster files, and validation of the examples that cannot be deployed here."""

import inspect
import shlex
import sys
from importlib.resources import files

import dask.config
import pytest
import yaml

from kmeans_dask.errors import ClusterError, UsageError
from kmeans_dask.execution import open_runner
from kmeans_dask.execution.cluster.config import ClusterConfig
from kmeans_dask.execution.cluster.deploy import build_cluster_kwargs, import_cluster_class
from kmeans_dask.settings import Settings
from tests.clusters import REPOSITORY_ROOT, write_cluster_file

SLURM_YAML = "module: dask_jobqueue\nclass: SLURMCluster\n"
SSH_YAML = "class: SSHCluster\nkwargs: {hosts: [127.0.0.1, 127.0.0.1]}\n"


def load_config(directory, content):
    (directory / "c.yaml").write_bytes(content)
    return ClusterConfig.load(str(directory / "c.yaml"))


def render_job_script(path):
    """Return the script that dask-jobqueue would submit. With no workers, it submits nothing."""
    config = ClusterConfig.load(str(path))
    with import_cluster_class(config)(**build_cluster_kwargs(config)) as cluster:
        return cluster.job_script()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfclass: LocalCluster\r\nscale: 2\r\nkwargs:\r\n  memory_limit: 1GB\r\n",
        "class: LocalCluster\nscale: 2\nkwargs: {memory_limit: 1GB}".encode("utf-16"),
        b"version: 1\nmodule: distributed\nclass: LocalCluster\nargs: []\nscale: '2'\n"
        b"kwargs: {memory-limit: 1GB}",
        b"class: LocalCluster\nscale: 2\nargs:\ntls:\nkwargs: {memory_limit: 1GB}",
    ],
)
def test_equivalent_encodings_and_key_spellings_load_equal(tmp_path, content):
    expected = load_config(
        tmp_path, b"class: LocalCluster\nscale: 2\nkwargs: {memory_limit: 1GB}\n"
    )
    assert load_config(tmp_path, content) == expected


def test_only_count_arguments_are_parsed_as_integers(tmp_path):
    config = load_config(
        tmp_path, b"class: C\nkwargs: {walltime: 12:00:00, account: 012, cores: '4'}"
    )
    assert config.kwargs == {"walltime": "12:00:00", "account": "012", "cores": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a YAML mapping"),
        ("class: LocalCluster\nkwargs: {password: 'hunter2}\n", "line 3 is not valid YAML"),
        ("class: LocalCluster\nscale: 1\nscale: 2", "line 3 .* duplicate key 'scale'"),
        ("scale: 2", "missing the key class"),
        ("class: LocalCluster\nscales: 2", "Did you mean 'scale'"),
        ("class: LocalCluster\nthreads_per_worker: 2", "go under kwargs"),
        ("class: LocalCluster\nscale: 0", ">= 1 in scale"),
        ("class: LocalCluster\nscale: 1\nadapt: {maximum: 2}", "mutually exclusive"),
        ("class: LocalCluster\nadapt: {minimum: 3, maximum: 2}", "minimum 3 exceeds maximum 2"),
        ("class: LocalClustre", "Did you mean 'LocalCluster'"),
        ("class: SLURMCluster", "Select another module"),
        ("class: LocalCluster\nkwargs: {n_worker: 2}", "Did you mean 'n_workers'"),
        ("class: LocalCluster\ntls: {ca_file: a, cert: b, key: c}", "no such file"),
        (SSH_YAML + "scale: 2", "list of hosts"),
        (SSH_YAML + "tls: true", "needs ca_file"),
        (SSH_YAML.replace("]", "], worker_options: {name: it's}"), "apostrophe"),
        ("class: SSHCluster", "'hosts' must list"),
        ("class: LocalCluster\nkwargs: {n_workers: 0}", "starts no workers"),
        (SLURM_YAML + "scale: 1\nkwargs: {cores: 1, memory: 1GB, qeue: a}", "argument 'qeue'"),
        (SLURM_YAML + "scale: 1", "cores and memory"),
    ],
)
def test_invalid_file_raises_one_line_error_without_secrets(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    settings = Settings.from_mapping({"cluster": tmp_path / "c.yaml"})
    with pytest.raises(UsageError, match=f"c.yaml.*{message}") as raised, open_runner(settings):
        pass
    assert "\n" not in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("blocked_module", "message"),
    [("dask_jobqueue", r"\[jobqueue\]"), ("absent", "sbatch is not on PATH")],
)
def test_missing_module_or_program_is_named(tmp_path, monkeypatch, blocked_module, message):
    monkeypatch.setitem(sys.modules, blocked_module, None)
    monkeypatch.setenv("PATH", str(tmp_path))
    path = write_cluster_file(
        tmp_path, "slurm.yaml", {"interface": None, "log_directory": None}, tls=None
    )
    with (
        pytest.raises(ClusterError, match=message),
        open_runner(Settings.from_mapping({"cluster": path})),
    ):
        pass


def test_pbs_job_script_has_expected_directives_and_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    script = render_job_script(write_cluster_file(tmp_path, "pbs.yaml", {"interface": None}))
    *directives, command = script.strip().splitlines()
    for expected in ("-q workq", "-l select=1:ncpus=16:mem=32gb", "-l walltime=04:00:00"):
        assert f"#PBS {expected}" in directives
    python, _, _, address, *_ = shlex.split(command)
    assert python == "/my tools/python"
    assert address.startswith("tls://127.0.0.1:")
    for expected in ("--nthreads 16", "--lifetime 230m", "--tls-key ~/.", "-address 127.0.0.1:0"):
        assert expected in command


def test_site_jobqueue_settings_apply_unless_cluster_file_overrides_them(tmp_path):
    site_settings = {
        "jobqueue.slurm.python": "/site/python",
        "jobqueue.slurm.interface": "lo",
        "jobqueue.slurm.shared-temp-directory": str(tmp_path),
        "jobqueue.slurm.worker-extra-args": ["--resources", "site=1"],
        "jobqueue.slurm.scheduler-options": {"idle-timeout": "2h", "dashboard_address": ":0"},
    }
    kwargs = {"interface": None, "log_directory": None, "worker_extra_args": None}
    with dask.config.set(site_settings):
        path = write_cluster_file(tmp_path, "slurm.yaml", kwargs)
        script = render_job_script(path)
        options = build_cluster_kwargs(ClusterConfig.load(str(path)))["scheduler_options"]
        overrides = {"python": "/own/python", "worker_extra_args": ["--resources", "own=1"]}
        own_script = render_job_script(
            write_cluster_file(tmp_path, "slurm.yaml", kwargs | overrides)
        )
    for expected in ("/site/python -m", "--interface lo", "site=1", f"--tls-key {tmp_path}/"):
        assert expected in script
    assert options == {"idle_timeout": "2h", "dashboard_address": "127.0.0.1:0"}
    assert "/own/python -m" in own_script
    assert "own=1" in own_script
    assert "site=1" not in own_script


def test_site_network_requires_tls_or_confirmation(tmp_path):
    def get_scheduler_options(interface=None, **keys):
        path = write_cluster_file(tmp_path, "slurm.yaml", {"interface": interface}, **keys)
        return build_cluster_kwargs(ClusterConfig.load(str(path)))["scheduler_options"]

    with dask.config.set({"jobqueue.slurm.scheduler-options": {"host": "login.example.org"}}):
        assert get_scheduler_options()["host"] == "login.example.org"
        assert "host" not in get_scheduler_options("ib0", tls=None)
        with pytest.raises(UsageError, match=r"listen on login\.example\.org.* 'tls: true'"):
            get_scheduler_options(tls=None)


def test_kubernetes_resource_matches_operator_schema():
    from dask_kubernetes.operator import make_cluster_spec

    config = ClusterConfig.load(str(REPOSITORY_ROOT / "cluster-configs/kubernetes.yaml"))
    kwargs = build_cluster_kwargs(config)
    assert kwargs.keys() <= inspect.signature(import_cluster_class(config)).parameters.keys()

    resource = kwargs["custom_cluster_spec"]
    default_resource = make_cluster_spec(resource["metadata"]["name"])
    assert (
        resource["spec"]["scheduler"]["service"] == default_resource["spec"]["scheduler"]["service"]
    )

    chart = files("dask_kubernetes") / "operator/deployment/helm/dask-kubernetes-operator"
    definition = yaml.load((chart / "crds/daskcluster.yaml").read_text(), yaml.CSafeLoader)
    [version] = definition["spec"]["versions"]
    assert resource["apiVersion"] == f"{definition['spec']['group']}/{version['name']}"
    check_schema(resource["spec"], version["schema"]["openAPIV3Schema"]["properties"]["spec"])


def check_schema(value, schema):
    """Check `value` against `schema`, rejecting the unknown keys that Kubernetes would drop."""
    python_types = {"object": dict, "array": list, "string": str, "integer": int, None: int | str}
    assert isinstance(value, python_types[schema.get("type")])
    if isinstance(value, dict):
        assert set(schema.get("required", [])) <= value.keys()
        for key, item in value.items():
            check_schema(item, schema.get("additionalProperties") or schema["properties"][key])
    elif isinstance(value, list):
        for item in value:
            check_schema(item, schema["items"])
