"""An inference process: it follows its node's weights, and samples rollouts with them.

    inference.py DATA_DIR [MODEL]

Each line of stdin is a JSON request for a version, and gets one line of JSON in reply. Weights
arrive only through pulsenet.
"""

import json
import sys

import torch

import pulsenet
from learning import sample
from policies import load_policy
from processes import TIMEOUT_SECONDS


def serve(data_dir: str, model_id: str | None = None) -> None:
    torch.set_num_threads(1)
    policy = load_policy(model_id)
    with pulsenet.Subscriber(data_dir) as subscriber:
        for request in map(json.loads, sys.stdin):
            subscriber.wait(request["version"], timeout=TIMEOUT_SECONDS)
            reply = {"version": subscriber.sync(policy.model, timeout=TIMEOUT_SECONDS)}
            if "questions" in request:
                reply["rollouts"] = sample(policy, request["questions"]).tolist()
            if "save_to" in request:
                torch.save(dict(policy.model.named_parameters()), request["save_to"])
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
