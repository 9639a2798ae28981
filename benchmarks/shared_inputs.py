"""What `--shared-input` saves in a ranking request: python benchmarks/shared_inputs.py MODELS

MODELS is the folder that workloads.py has filled. Each request has one user and 500 candidates, with the
user's inputs repeated or sent once. The times are the server's CPU time. This needs Linux.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import serving_requests as requests
from serving import read_calls
from serving_features import cpu_time
from serving_tools import Server

import unflow

CANDIDATES = 500
USERS = {
    "din": [*(f"u{number}" for number in range(8)), "item_history", "brand_history"],
    # Its inputs have no meaning, so about half of each kind stand for the user's.
    "deepfm": [*(f"C{number}" for number in range(13)), *(f"I{number}" for number in range(7))],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    folder = parser.parse_args().models.resolve()
    print(f"{'':22}{'repeated':>24}{'sent once':>24}")
    for name, user in USERS.items():
        calls = read_calls(folder / name)
        once = {
            key: x[:1] if key in user else np.resize(x, CANDIDATES) for key, x in calls[max(calls)][0].items()
        }
        repeated = {key: np.resize(x, CANDIDATES) for key, x in once.items()}
        server = Server(f"--shared-input={','.join(user)}", m=folder / name)
        with server, requests.Caller(server.port, server.grpc_port) as caller:
            with unflow.Client(server.client_url("m", "EAS")) as client:
                np.testing.assert_allclose(
                    *(client.predict(x)["probs"] for x in (once, repeated)), 1e-4, 1e-6
                )
            for form in ("EAS", "gRPC", "REST columns"):
                cells = []
                for request in (requests.predict("m", form, inputs) for inputs in (repeated, once)):
                    seconds = cpu_time(partial(caller.answer, request), server.cpu_seconds)
                    cells.append(f"{len(request.body) / 1000:.0f} kB, {seconds * 1000:.2f} ms")
                print(f"{name:8}{form:14}{cells[0]:>24}{cells[1]:>24}", flush=True)


if __name__ == "__main__":
    main()
