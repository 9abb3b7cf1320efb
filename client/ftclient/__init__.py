"""The clients of ftcluster: a Python library and `ftctl`.

with ftclient.Client() as client:
    for response in client.stream("Once upon a time", max_new_tokens=32):
        print(response.outputs[0].text, end="")
"""

from ftclient.aio import AsyncClient
from ftclient.connection import Error
from ftclient.requests import Prompt, Settings, Tool
from ftclient.sync import Client
from ftcluster.v1.admin_pb2 import ClusterStatus
from ftcluster.v1.inference_pb2 import FinishReason, GenerateResponse, Message, Model

__all__ = [
    "AsyncClient",
    "Client",
    "ClusterStatus",
    "Error",
    "FinishReason",
    "GenerateResponse",
    "Message",
    "Model",
    "Prompt",
    "Settings",
    "Tool",
]
