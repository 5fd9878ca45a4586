"""Weights that the real Run:ai streamer reads from a real S3 server."""

import os
import shutil
import time
import uuid
from functools import partial
from types import SimpleNamespace

import boto3
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import small_models
from harness.stores import Seaweed
from kvcache_connector.vllm.identity import listings
from tests.conftest import SHAPE
from tests.models.kinds import KINDS, ON_OLDEST_VLLM
from tests.models.rig import attached, refusals, running_daemon, with_connector
from tests.support import same

serves_a_bucket = pytest.mark.skipif(
    ON_OLDEST_VLLM, reason="offline, vLLM 0.19 takes a bucket's URL for a name on the hub"
)

BUCKET = "blocks"
CLOCK_ERROR_S = 10


def connect(env):
    keys = {"aws_access_key_id": Seaweed.KEY, "aws_secret_access_key": Seaweed.SECRET}
    return boto3.client("s3", "us-east-1", endpoint_url=env["AWS_ENDPOINT_URL"], **keys)


@pytest.fixture(scope="module")
def s3_env(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield {
            "AWS_ENDPOINT_URL": server.url.partition("endpoint=")[2],
            "AWS_ACCESS_KEY_ID": Seaweed.KEY,
            "AWS_SECRET_ACCESS_KEY": Seaweed.SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        }


@pytest.fixture
def folder(s3_env, tmp_path, monkeypatch):
    for name, value in s3_env.items():
        monkeypatch.setenv(name, value)
    return Folder(s3_env, tmp_path)


@pytest.fixture
def daemon(tmp_path):
    with running_daemon(tmp_path) as running:
        yield running


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return small_models.write(tmp_path_factory.mktemp("retrained"), SHAPE, seed=1)


class Folder:
    """A new folder in the bucket."""

    def __init__(self, env, scratch):
        self.env, self.scratch, self.s3 = env, scratch, connect(env)
        self.prefix = uuid.uuid4().hex
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.weights = {"Bucket": BUCKET, "Key": f"{self.prefix}/model.safetensors"}

    def upload(self, model):
        for path in model.iterdir():
            self.s3.put_object(
                Bucket=BUCKET, Key=f"{self.prefix}/{path.name}", Body=path.read_bytes()
            )

    def begin_multipart(self, model):
        """Returns the arguments that complete the upload."""
        upload = self.weights | {
            "UploadId": self.s3.create_multipart_upload(**self.weights)["UploadId"]
        }
        body = (model / "model.safetensors").read_bytes()
        etag = self.s3.upload_part(**upload, PartNumber=1, Body=body)["ETag"]
        return upload | {"MultipartUpload": {"Parts": [{"PartNumber": 1, "ETag": etag}]}}

    def publish(self, model):
        """Uploads a model, and waits until it is old enough to be cached."""
        self.upload(model)
        largest = max(path.stat().st_size for path in model.iterdir())
        time.sleep(CLOCK_ERROR_S + 2 + largest / 1e6)

    def on(self, host):
        """The arguments of an engine, with vLLM's folders as they are on that host."""
        root = self.scratch / host
        env = {"VLLM_CACHE_ROOT": str(root), "VLLM_ASSETS_CACHE": str(root / "assets")}
        return {"log": self.scratch / f"{uuid.uuid4().hex}.log", "env": self.env | env}


def after_the_load(env, method, arguments):
    from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader

    load = RunaiModelStreamerLoader.load_weights

    def load_and_call(*args, **options):
        load(*args, **options)
        getattr(connect(env), method)(**arguments)

    RunaiModelStreamerLoader.load_weights = load_and_call


def write_shard(model, folder):
    """A CPU engine cannot save its own shard, since it drops the weights that it has packed."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(model / "model.safetensors")
    for layer in range(SHAPE.layers):
        for module, parts in (("self_attn", ["q", "k", "v"]), ("mlp", ["gate", "up"])):
            name = f"model.layers.{layer}.{module}.{{}}_proj.weight".format
            fused = np.concatenate([tensors.pop(name(part)) for part in parts])
            tensors[name("gate_up" if module == "mlp" else "qkv")] = fused
        for scale in ("q", "k", "v", "prob"):
            tensors[f"model.layers.{layer}.self_attn.attn._{scale}_scale"] = np.ones((), "float32")
    save_file(tensors, folder / "model-rank-0-part-0.safetensors")
    return folder


def assert_refused(engine):
    (refusal,) = refusals(engine)
    assert "may have changed since vLLM started" in refusal


@serves_a_bucket
def test_another_host_hits_and_new_weights_at_the_same_url_miss(folder, daemon, model, retrained):
    folder.publish(model)
    with attached(folder.url, daemon, **folder.on("first")) as rig:
        prompt = rig.prompt()
        old = rig.warm(prompt)
    with attached(f"{folder.url}/", daemon, **folder.on("second")) as rig:
        rig.assert_reloads(prompt, old)
    folder.publish(retrained)
    with attached(folder.url, daemon, **folder.on("first")) as rig:
        new = rig.warm(prompt)
        assert not same(new, old)
        rig.assert_reloads(prompt, new)


@serves_a_bucket
def test_weights_replaced_after_the_load_are_refused(folder, daemon, model, retrained):
    folder.publish(model)
    put = folder.weights | {"Body": (retrained / "model.safetensors").read_bytes()}
    alter = partial(after_the_load, folder.env, "put_object", put)
    with with_connector(folder.url, daemon, alter=alter, **folder.on("host")) as engine:
        assert_refused(engine)


@serves_a_bucket
def test_an_upload_that_ends_after_the_load_is_refused_until_a_restart(
    folder, daemon, model, retrained
):
    completion = folder.begin_multipart(retrained)
    folder.publish(model)
    alter = partial(after_the_load, folder.env, "complete_multipart_upload", completion)
    with with_connector(folder.url, daemon, alter=alter, **folder.on("host")) as engine:
        assert_refused(engine)
    time.sleep(CLOCK_ERROR_S)
    # A host that has not seen the upload complete cannot tell when it ended.
    with with_connector(folder.url, daemon, **folder.on("other")) as engine:
        assert_refused(engine)
    with attached(folder.url, daemon, **folder.on("host")) as rig:
        prompt = rig.prompt()
        rig.assert_reloads(prompt, rig.warm(prompt))


def test_a_draft_model_in_a_bucket_counts(folder, daemon, tmp_path):
    args = KINDS["eagle"].prepare(tmp_path / "model")
    head = tmp_path / "model/head"
    args["speculative_config"]["model"] = folder.url
    args |= {"daemon": daemon, "load_format": "runai_streamer"}
    folder.publish(head)
    with attached(**args, **folder.on("first")) as rig:
        prompt = rig.prompt()
        cold = rig.compute(prompt)
        rig.reload(prompt)
    with attached(**args, **folder.on("second")) as rig:
        assert same(rig.reload(prompt), cold)
    weights = head / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\x3e")
    folder.publish(head)
    with attached(**args, **folder.on("first")) as rig:
        rig.compute(prompt)


@serves_a_bucket
def test_sharded_weights_hit_from_a_bucket_and_from_a_folder(folder, daemon, model, tmp_path):
    shards = write_shard(model, tmp_path / "shards")
    folder.publish(shards)
    args = {"daemon": daemon, "load_format": "runai_streamer_sharded"}
    for source in (folder.url, shards):
        with attached(source, **args, **folder.on("first")) as rig:
            prompt = rig.prompt()
            local = rig.warm(prompt)
        with attached(source, **args, **folder.on("second")) as rig:
            rig.assert_reloads(prompt, local)


def test_only_a_recursive_listing_has_subfolders_and_none_has_neighbours(folder):
    for name in ("/top", "/sub/below", "-neighbour"):
        folder.s3.put_object(Bucket=BUCKET, Key=folder.prefix + name, Body=b"x")
    for recursive, names in ((False, {"top"}), (True, {"top", "below"})):
        entries = listings.list_folder(folder.url, recursive)
        assert {entry.location.rpartition("/")[2] for entry in entries} == names


@pytest.mark.parametrize("ahead_s", [-600, 600])
def test_times_are_given_by_this_hosts_clock(folder, monkeypatch, ahead_s):
    folder.s3.put_object(**folder.weights, Body=b"x")
    now = time.time
    monkeypatch.setattr(listings, "time", SimpleNamespace(time=lambda: now() + ahead_s))
    (entry,) = listings.list_folder(folder.url, recursive=False)
    assert entry.visible_by_s == pytest.approx(now() + ahead_s, abs=5)
