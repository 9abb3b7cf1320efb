"""Stream an answer with ftclient. It finds the cluster through FT_ADDRESS and FT_API_KEY."""

import ftclient

question = [{"role": "user", "content": "What is the capital of France?"}]

with ftclient.Client() as client:
    for response in client.stream(question, max_new_tokens=32):
        print(response.outputs[0].text, end="", flush=True)
    print()
