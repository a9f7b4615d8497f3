"""python run_agents.py MODEL: each client, on its defaults, asks a question that needs a tool.

The environment says where the server is. Prints the cities that the tool was asked about, and the answer.
"""

import asyncio
import json
import sys

import agents
import anthropic
import ollama
import openai
import pydantic
import pydantic_ai
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

MODEL = sys.argv[1]
QUESTION = "What is the weather in Oslo? Use the get_weather function."
asked = []


def get_weather(city: str) -> str:
    """Gives the weather in a city."""
    asked.append(city)
    return "It is snowing."


class Place(pydantic.BaseModel):
    city: str


async def with_pydantic_ai(kind, stream):
    agent = pydantic_ai.Agent(kind(MODEL), tools=[get_weather])
    if not stream:
        return (await agent.run(QUESTION)).output

    async def read(_, events):
        async for _ in events:
            pass

    return (await agent.run(QUESTION, event_stream_handler=read)).output


async def with_an_output_type(stream):
    agent = pydantic_ai.Agent(OpenAIResponsesModel(MODEL), output_type=Place)
    if stream:
        async with agent.run_stream("Name the city: I live in Oslo.") as result:
            place = await result.get_output()
    else:
        place = (await agent.run("Name the city: I live in Oslo.")).output
    asked.append(place.city)
    return place.city


async def with_the_agents_sdk(stream):
    agent = agents.Agent("Assistant", model=MODEL, tools=[agents.function_tool(get_weather)])
    if not stream:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": get_weather.__doc__, "parameters": SCHEMA}


async def with_chat_completions(stream):
    chat, messages = openai.OpenAI().chat.completions, [{"role": "user", "content": QUESTION}]
    for _ in range(4):
        options = {
            "model": MODEL,
            "messages": messages,
            "tools": [{"type": "function", "function": FUNCTION}],
        }
        if stream:
            with chat.stream(**options) as source:
                reply = source.get_final_completion().choices[0].message
        else:
            reply = chat.create(**options).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def with_responses(stream):
    responses, turn = openai.OpenAI().responses, {"input": QUESTION}
    for _ in range(4):
        options = {"model": MODEL, "tools": [{"type": "function", **FUNCTION}], **turn}
        if stream:
            with responses.stream(**options) as source:
                reply = source.get_final_response()
        else:
            reply = responses.create(**options)
        results = [
            {
                "type": "function_call_output",
                "call_id": own.call_id,
                "output": get_weather(**json.loads(own.arguments)),
            }
            for own in reply.output
            if own.type == "function_call"
        ]
        if not results:
            return reply.output_text
        turn = {"input": results, "previous_response_id": reply.id}


async def with_anthropic(stream):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=200,
        max_iterations=4,
        stream=stream,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(get_weather)],
    )
    return getattr(runner.until_done().content[0], "text", None)


async def with_ollama(stream):
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(4):
        reply = ollama.chat(MODEL, messages, tools=[get_weather], stream=stream)
        parts = [part.message for part in (reply if stream else [reply])]
        text, calls = "".join(p.content for p in parts), [call for p in parts for call in p.tool_calls or ()]
        if not calls:
            return text
        messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        for call in calls:
            result = get_weather(**call.function.arguments)
            messages.append({"role": "tool", "tool_name": call.function.name, "content": result})


CLIENTS = {
    "openai, chat": with_chat_completions,
    "openai, responses": with_responses,
    "anthropic": with_anthropic,
    "ollama": with_ollama,
    "pydantic-ai, chat": lambda stream: with_pydantic_ai(OpenAIChatModel, stream),
    "pydantic-ai, responses": lambda stream: with_pydantic_ai(OpenAIResponsesModel, stream),
    "pydantic-ai, messages": lambda stream: with_pydantic_ai(AnthropicModel, stream),
    "pydantic-ai, output type": with_an_output_type,
    "agents": with_the_agents_sdk,
}


async def main():
    agents.set_tracing_disabled(True)
    for name, run in CLIENTS.items():
        for stream in (False, True):
            asked.clear()
            answer = await run(stream)
            print(
                json.dumps({"client": name, "stream": stream, "asked": asked, "answer": answer}), flush=True
            )


asyncio.run(main())
