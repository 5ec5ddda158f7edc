"""Drives the fake provider at the given URL with the official clients.

Each case reads one reply through the client's own accumulator. If the reply has calls, it is sent
back with their results, and the strict fake must accept that.
"""

import json
import sys
import traceback
from dataclasses import dataclass, field
from itertools import product

import anthropic
import openai

MODEL = "some-model"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
OPTIONS = {"api_key": "dummy", "max_retries": 0, "_strict_response_validation": True}


@dataclass
class Seen:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    usage: tuple = (11, 7)
    model: str = MODEL


READ_A, READ_B = ("read", {"path": "a.txt"}), ("read", {"path": "b.txt"})
EXPECTED = {
    "text": Seen(text="Hello, wörld"),
    "tools": Seen(calls=[READ_A, READ_B]),
    "reasoning": Seen(text="Looking.", reasoning="Read it first.", calls=[READ_A]),
}


def chat(url, history, streamed):
    """Returns what was seen, and the messages that continue the conversation."""
    api = openai.OpenAI(base_url=f"{url}/v1", **OPTIONS).chat.completions
    tool = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
    request = {"model": MODEL, "messages": history, "tools": [tool]}
    if streamed:
        with api.stream(**request, stream_options={"include_usage": True}) as stream:
            reply = stream.get_final_completion()
    else:
        reply = api.create(**request)
    message = reply.choices[0].message
    calls = message.tool_calls or []
    seen = Seen(
        message.content or "",
        getattr(message, "reasoning_content", ""),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        (reply.usage.prompt_tokens, reply.usage.completion_tokens),
        reply.model,
    )
    results = [{"role": "tool", "tool_call_id": c.id, "content": "x"} for c in calls]
    return seen, [message.to_dict(), *results]


def responses(url, history, streamed):
    api = openai.OpenAI(base_url=f"{url}/v1", **OPTIONS).responses
    tool = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
    request = {"model": MODEL, "input": history, "tools": [tool], "store": False}
    if streamed:
        with api.stream(**request) as stream:
            reply = stream.get_final_response()
    else:
        reply = api.create(**request)
    calls = [item for item in reply.output if item.type == "function_call"]
    thoughts = [item for item in reply.output if item.type == "reasoning"]
    seen = Seen(
        reply.output_text,
        "".join(part.text for item in thoughts for part in item.summary),
        [(call.name, json.loads(call.arguments)) for call in calls],
        (reply.usage.input_tokens, reply.usage.output_tokens),
        reply.model,
    )
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "x"}
        for call in calls
    ]
    return seen, [*reply.output, *results]


def messages(url, history, streamed):
    api = anthropic.Anthropic(base_url=url, **OPTIONS).messages
    tool = {"name": "read", "input_schema": SCHEMA}
    request = {"model": MODEL, "messages": history, "tools": [tool], "max_tokens": 2048}
    if streamed:
        with api.stream(**request) as stream:
            reply = stream.get_final_message()
    else:
        reply = api.create(**request)
    calls = [block for block in reply.content if block.type == "tool_use"]
    seen = Seen(
        "".join(block.text for block in reply.content if block.type == "text"),
        "".join(block.thinking for block in reply.content if block.type == "thinking"),
        [(call.name, call.input) for call in calls],
        (reply.usage.input_tokens, reply.usage.output_tokens),
        reply.model,
    )
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": "x"}
        for call in calls
    ]
    said = {"role": "assistant", "content": reply.content}
    return seen, [said, {"role": "user", "content": results}]


WIRES = [chat, responses, messages]


def expect(actual, expected):
    if actual != expected:
        raise AssertionError(f"expected {expected!r}, got {actual!r}")


def check_case(url, wire, kind, streamed):
    history = [{"role": "user", "content": kind}]
    seen, continuation = wire(url, history, streamed)
    expect(seen, EXPECTED[kind])
    if seen.calls:
        expect(wire(url, history + continuation, streamed)[0].text, "thanks")


def check_validation_is_on(url):
    for wire in WIRES:
        try:
            wire(url, [{"role": "user", "content": "malformed"}], streamed=False)
        except (
            openai.APIResponseValidationError,
            anthropic.APIResponseValidationError,
        ):
            continue
        raise AssertionError(f"{wire.__name__} accepted a malformed reply")


def check_side_routes(url):
    claude = anthropic.Anthropic(base_url=url, **OPTIONS)
    for client in (openai.OpenAI(base_url=f"{url}/v1", **OPTIONS), claude):
        expect([model.id for model in client.models.list()], ["fake-model"])
    history = [{"role": "user", "content": "hi"}]
    count = claude.messages.count_tokens(model=MODEL, messages=history)
    expect(count.input_tokens > 0, True)


def main(url):
    check_validation_is_on(url)
    check_side_routes(url)
    cases = list(product(WIRES, EXPECTED, [True, False]))
    passed = 0
    for wire, kind, streamed in cases:
        name = f"{wire.__name__}, {kind}, {'streamed' if streamed else 'plain'}"
        try:
            check_case(url, wire, kind, streamed)
        except (AssertionError, openai.OpenAIError, anthropic.AnthropicError):
            print(f"FAILED {name}\n{traceback.format_exc()}")
        else:
            print(f"ok {name}")
            passed += 1
    print(f"{passed} of {len(cases)}")
    return 0 if passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
