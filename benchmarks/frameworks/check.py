"""Whether each agent framework gets structured output and completes a tool round trip, unchanged.

    python -m venv .venv-frameworks
    .venv-frameworks/bin/pip install -r benchmarks/frameworks/requirements.txt
    .venv-frameworks/bin/python benchmarks/frameworks/check.py [--url URL] [NAME...]

It calls a cluster that is already running, with FT_API_KEY if that is set. The first call is
forced, as a small model seldom chooses a tool. A round trip counts if the tool ran and the final
answer repeats the temperature that only the tool knew.
"""

import argparse
import json
import os
import sys
from functools import partial
from typing import Any, NamedTuple

import anthropic
import openai
from pydantic import BaseModel

# Read as the frameworks are imported, which is why each is imported where it is used.
os.environ |= {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}

FACT = "Ada is 36 years old. Give her name and age."
QUESTION = "What is the temperature in Paris?"
DEGREES = "23"
MAX_TOKENS = 200


class Person(BaseModel):
    name: str
    age: int


class Weather(BaseModel):
    """Get the current temperature in a city."""

    city: str


class Results(NamedTuple):
    person: Any
    answer: str | None


cities: list[str] = []  # that the tool was asked about


def weather(city: str) -> str:
    """Get the current temperature in a city."""
    cities.append(city)
    return f"It is {DEGREES} degrees in {city}."


def asking(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def tool_message(call: Any) -> dict[str, str]:
    result = weather(**json.loads(call.function.arguments))
    return {"role": "tool", "tool_call_id": call.id, "content": result}


def over_chat_completions(create: Any) -> str | None:
    messages, tools = asking(QUESTION), [openai.pydantic_function_tool(Weather, name="weather")]
    reply = create(messages=messages, tools=tools, tool_choice="required").choices[0].message
    messages += [reply, *map(tool_message, reply.tool_calls)]
    return create(messages=messages, tools=tools).choices[0].message.content


def with_openai(model: str) -> Results:
    chat = openai.OpenAI().chat.completions
    settings = {"model": model, "temperature": 0, "max_tokens": MAX_TOKENS}
    parsed = chat.parse(messages=asking(FACT), response_format=Person, **settings)
    answer = over_chat_completions(partial(chat.create, **settings))
    return Results(parsed.choices[0].message.parsed, answer)


def with_anthropic(model: str) -> Results:
    messages = anthropic.Anthropic().messages
    settings = {"model": model, "max_tokens": MAX_TOKENS, "extra_body": {"temperature": 0}}
    person = messages.parse(messages=asking(FACT), output_format=Person, **settings).parsed_output

    turns, tools = asking(QUESTION), [anthropic.beta_tool(weather).to_dict()]
    reply = messages.create(messages=turns, tools=tools, tool_choice={"type": "any"}, **settings)
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": weather(**block.input)}
        for block in reply.content
        if block.type == "tool_use"
    ]
    turns += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    final = messages.create(messages=turns, tools=tools, **settings)
    return Results(person, "".join(block.text for block in final.content if block.type == "text"))


def with_langchain(model: str) -> Results:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    llm, lookup = ChatOpenAI(model=model, temperature=0, max_tokens=MAX_TOKENS), tool(weather)
    person = llm.with_structured_output(Person).invoke(FACT)
    reply = llm.bind_tools([lookup], tool_choice="any", strict=True).invoke(QUESTION)
    history = [*asking(QUESTION), reply, *map(lookup.invoke, reply.tool_calls)]
    return Results(person, llm.bind_tools([lookup]).invoke(history).text)


def with_instructor(model: str) -> Results:
    """Its structured output is itself a forced call, whose result then goes back."""
    import instructor

    client = instructor.from_openai(openai.OpenAI())
    settings = {"model": model, "temperature": 0, "max_tokens": MAX_TOKENS}
    person = client.create(Person, asking(FACT), **settings)
    _, completion = client.create_with_completion(asking(QUESTION), Weather, **settings)
    reply = completion.choices[0].message
    history = [*asking(QUESTION), reply.to_dict(), *map(tool_message, reply.tool_calls)]

    class Report(BaseModel):
        degrees: int

    return Results(person, str(client.create(Report, history, **settings).degrees))


def with_pydantic_ai(model: str) -> Results:
    from pydantic_ai import Agent

    name, settings = f"openai-chat:{model}", {"temperature": 0, "max_tokens": MAX_TOKENS}
    person = Agent(name, output_type=Person, model_settings=settings).run_sync(FACT).output

    def force_the_first_call(_: object) -> Any:
        return settings | {"tool_choice": "auto" if cities else "required"}

    agent = Agent(name, tools=[weather], model_settings=force_the_first_call)
    return Results(person, agent.run_sync(QUESTION).output)


def with_litellm(model: str) -> Results:
    import litellm

    create = partial(litellm.completion, f"openai/{model}", temperature=0, max_tokens=MAX_TOKENS)
    text = create(messages=asking(FACT), response_format=Person).choices[0].message.content
    return Results(Person.model_validate_json(text), over_chat_completions(create))


def with_openai_agents(model: str) -> Results:
    from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool

    agent = partial(Agent, "assistant", model=OpenAIResponsesModel(model, openai.AsyncOpenAI()))
    settings = partial(ModelSettings, temperature=0, max_tokens=MAX_TOKENS)
    person = Runner.run_sync(agent(output_type=Person, model_settings=settings()), FACT)
    caller = agent(tools=[function_tool(weather)], model_settings=settings(tool_choice="required"))
    return Results(person.final_output, Runner.run_sync(caller, QUESTION).final_output)


FRAMEWORKS = {
    "openai": with_openai,
    "anthropic": with_anthropic,
    "langchain": with_langchain,
    "instructor": with_instructor,
    "pydantic-ai": with_pydantic_ai,
    "litellm": with_litellm,
    "openai-agents": with_openai_agents,
}


def check(name: str, model: str) -> bool:
    cities.clear()
    try:
        person, answer = FRAMEWORKS[name](model)
    except Exception as error:
        print(f"{name:14} FAILED  {type(error).__name__}: {error}")
        return False
    is_ada = isinstance(person, Person) and (person.name, person.age) == ("Ada", 36)
    passed = is_ada and bool(cities) and DEGREES in (answer or "")
    print(f"{name:14} {'ok' if passed else 'WRONG':7} {person!r}, {cities}, {answer!r}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FRAMEWORKS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - FRAMEWORKS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(FRAMEWORKS)}")

    key, url = os.environ.get("FT_API_KEY", "none"), arguments.url.rstrip("/")
    os.environ |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
    os.environ |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key}
    try:
        model = openai.OpenAI().models.list().data[0].id
    except openai.APIError as error:
        parser.error(f"no cluster answers at {url}: {error}")
    passed = [check(name, model) for name in arguments.names or FRAMEWORKS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
