"""Send several prompts at once with asyncio. The cluster batches them."""

import asyncio

import ftclient

PROMPTS = ["The capital of France is", "Water boils at", "One, two, three,"]


async def main() -> None:
    async with ftclient.AsyncClient() as client:
        responses = await asyncio.gather(*(client.generate(p, max_new_tokens=8) for p in PROMPTS))
    for prompt, response in zip(PROMPTS, responses, strict=True):
        print(repr(prompt + response.outputs[0].text))


asyncio.run(main())
