"""Runs in .venv-triton, and makes the real tritonclient's calls for the tests.

Each line of input is a call in JSON, and each line of output is its result.
"""

import json
import sys

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

ADDRESSES = dict(zip(("grpc", "http"), sys.argv[1:3], strict=True))


def key():
    """A new dict each time, because the HTTP client adds its own headers to the one it is given."""
    return {"authorization": f"Bearer {sys.argv[3]}"}


def tensors(library, inputs, **options):
    for name, (datatype, values) in inputs.items():
        array = np.array(values, triton_to_np_dtype(datatype))
        yield library.InferInput(name, array.shape, datatype).set_data_from_numpy(array, **options)


def arrays(result):
    response = result.get_response()
    if isinstance(response, dict):
        names = [output["name"] for output in response["outputs"]]
    else:
        names = [output.name for output in response.outputs]
    return {name: result.as_numpy(name).tolist() for name in names}


def infer(library, client, model, inputs, outputs=(), binary=True, **options):
    form = {} if binary else {"binary_data": False}
    wanted = [library.InferRequestedOutput(name, **form) for name in outputs]
    sent = list(tensors(library, inputs, **form))
    return arrays(client.infer(model, sent, outputs=wanted or None, headers=key(), **options))


def stream(library, client, requests):
    responses = {request_id: [] for request_id in requests}

    def receive(result, error):
        if error:
            responses.setdefault("errors", []).append(error.message())
            return
        response = result.get_response()
        final = response.parameters["triton_final_response"].bool_param
        responses[response.id].append(arrays(result) | {"final": final})

    client.start_stream(receive, headers=key())
    for request_id, (model, inputs) in requests.items():
        client.async_stream_infer(model, list(tensors(library, inputs)), request_id=request_id)
    client.stop_stream()
    return responses


def ask(library, client, method, arguments=(), with_key=True):
    as_json = {"as_json": True} if library is tritonclient.grpc and "get_" in method else {}
    return getattr(client, method)(*arguments, headers=key() if with_key else None, **as_json)


for line in sys.stdin:
    call = json.loads(line)
    protocol, function = call.pop("protocol"), globals()[call.pop("function")]
    library = getattr(tritonclient, protocol)
    try:
        with library.InferenceServerClient(ADDRESSES[protocol]) as client:
            answer = {"result": function(library, client, **call)}
    except InferenceServerException as error:
        answer = {"error": f"{error.status()}: {error.message()}"}
    print(json.dumps(answer, default=bytes.decode), flush=True)
