"""Usage: write_loop.py dbos|langgraph BASE_URL DATABASE

The benchmark's tool loop on a durable-execution library: ask the model, write the file that it asks for, and ask again.
"""

import http.client
import json
import operator
import sys
from pathlib import Path
from typing import Annotated, TypedDict
from urllib.parse import urlparse

library, base_url, database = sys.argv[1:]
connection = http.client.HTTPConnection(urlparse(base_url).netloc)
PROMPT = {"role": "user", "content": "do the work"}


def ask(messages):
    body = json.dumps({"model": "m", "stream": True, "messages": messages}).encode()
    connection.request("POST", "/v1/chat/completions", body)
    first_event = connection.getresponse().read().split(b"\n")[0]
    return json.loads(first_event.removeprefix(b"data: "))["choices"][0]["delta"]


def act(reply):
    call = reply["tool_calls"][0]
    operation = json.loads(call["function"]["arguments"])["operations"][0]
    Path(operation["path"]).write_text(operation["content"])
    return {"role": "tool", "tool_call_id": call["id"], "content": "created"}


def on_dbos():
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{database}"})
    ask_step, act_step = DBOS.step()(ask), DBOS.step()(act)

    @DBOS.workflow()
    def loop():
        messages = [PROMPT]
        while "tool_calls" in (reply := ask_step(messages)):
            messages += [reply, act_step(reply)]

    DBOS.launch()
    loop()
    DBOS.destroy()


def on_langgraph():
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        messages: Annotated[list, operator.add]

    graph = StateGraph(State)
    graph.add_node("ask", lambda state: {"messages": [ask(state["messages"])]})
    graph.add_node("act", lambda state: {"messages": [act(state["messages"][-1])]})
    graph.add_edge(START, "ask")
    graph.add_edge("act", "ask")
    graph.add_conditional_edges("ask", lambda state: "act" if "tool_calls" in state["messages"][-1] else END)
    with SqliteSaver.from_conn_string(database) as saver:
        config = {"configurable": {"thread_id": "1"}, "recursion_limit": 10_000}
        graph.compile(checkpointer=saver).invoke({"messages": [PROMPT]}, config, durability="sync")


{"dbos": on_dbos, "langgraph": on_langgraph}[library]()
