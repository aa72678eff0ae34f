"""Tests of the Ray examples on a local cluster. Run only by `.ci/ray`, with no network access."""

import json
import os
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx2
import openai
import pytest
import ray
from ray import serve
from served_models import GREETING_MESSAGES

import quantlane as ql

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through .ci/ray"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    context = ray.init(num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=1 << 27)
    yield context
    ray.shutdown()


@pytest.fixture(scope="module")
def model(model_paths):
    return ql.load_model(model_paths["tiny"], "cpu")


def test_killed_replica_does_not_affect_requests_on_other_replicas(model_paths, model):
    build_app = runpy.run_path(EXAMPLES_DIRECTORY / "ray_serve.py")["build"]
    serve.run(build_app({"model": str(model_paths["tiny"]), "replicas": 2}))
    client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none", max_retries=0)
    fields = {"model": "any", "messages": GREETING_MESSAGES, "temperature": 0, "timeout": 120}
    expected_text = model.chat(GREETING_MESSAGES, 20).result().text
    response = client.chat.completions.create(**fields, max_tokens=20)
    assert response.choices[0].message.content == expected_text

    with ExitStack() as stack:
        streams = [
            stack.enter_context(
                client.chat.completions.create(**fields, max_tokens=3000, stream=True)
            )
            for _ in range(6)
        ]
        actors = [
            actor
            for actor in ray.util.list_named_actors(all_namespaces=True)
            if "#Replica#" in actor["name"]
        ]
        replicas = [ray.get_actor(**actor) for actor in actors]
        request_counts = ray.get(
            [replica.get_num_ongoing_requests.remote() for replica in replicas]
        )
        assert len(request_counts) == 2 and sum(request_counts) == 6 and min(request_counts) > 0
        ray.kill(replicas[0])
        for _ in range(4):  # send requests before the replacement replica starts
            response = client.chat.completions.create(**fields, max_tokens=20)
            assert response.choices[0].message.content == expected_text
        assert sum(map(is_complete, streams)) == request_counts[1]
    serve.shutdown()


def is_complete(stream):
    try:
        return list(stream)[-1].choices[0].finish_reason == "length"
    except (httpx2.TransportError, openai.APIConnectionError):
        return False


def test_ray_data_job_matches_chat_batch(model_paths, model, cluster, tmp_path):
    questions = [f"What is {index} + {index}?" for index in range(20)]
    (tmp_path / "questions.txt").write_text("\n".join(questions))
    arguments = [
        model_paths["tiny"],
        tmp_path / "questions.txt",
        tmp_path / "out",
        "--max-tokens",
        "4",
    ]
    environment = os.environ | {"RAY_ADDRESS": cluster.address_info["gcs_address"]}
    subprocess.run(
        [sys.executable, EXAMPLES_DIRECTORY / "ray_data.py", *arguments],
        env=environment,
        check=True,
    )
    lines = [
        line for file in (tmp_path / "out").iterdir() for line in file.read_text().splitlines()
    ]
    actual = {row["text"]: row["answer"] for row in map(json.loads, lines)}
    expected = model.chat_batch([[("user", question)] for question in questions], 4)
    assert actual == {
        question: completion.content for question, completion in zip(questions, expected)
    }
