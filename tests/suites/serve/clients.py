"""Usage: clients.py URL STDIO_COMMAND... Prints the name of each case that passes."""

import asyncio
import os
import sys

from a2a.client import ClientConfig, create_client
from a2a.helpers import get_artifact_text, new_text_message
from a2a.types import (
    GetTaskRequest,
    ListTasksRequest,
    Role,
    SendMessageRequest,
    TaskState,
)
from mcp import Client, StdioServerParameters


async def a2a(url, streaming):
    context = "streaming" if streaming else "blocking"
    client = await create_client(url, client_config=ClientConfig(streaming=streaming))
    for text, expected in [("one", "heard: one"), ("two", "heard: one, two")]:
        message = new_text_message(text, context_id=context, role=Role.ROLE_USER)
        events = [event async for event in client.send_message(SendMessageRequest(message=message))]
        if streaming:
            artifacts = [e.artifact_update.artifact for e in events if e.HasField("artifact_update")]
            state = events[-1].status_update.status.state
        else:
            artifacts, state = events[0].task.artifacts, events[0].task.status.state
        assert "".join(map(get_artifact_text, artifacts)) == expected, events
        assert state == TaskState.TASK_STATE_COMPLETED, events
        task = await client.get_task(GetTaskRequest(id=events[0].task.id))
        assert get_artifact_text(task.artifacts[0]) == expected, task
    listed = await client.list_tasks(ListTasksRequest(context_id=context))
    assert listed.total_size == 2, listed
    await client.close()
    print("a2a", context)


async def mcp(name, server, **options):
    async with Client(server, **options) as client:
        tools = {tool.name for tool in (await client.list_tools()).tools}
        assert {"commit_memory", "recall_memory", "spawn_task", "wait_task"} <= tools, tools
        await client.call_tool("commit_memory", {"key": name, "value": "blue"})
        recalled = await client.call_tool("recall_memory", {"key": name})
        assert recalled.content[0].text == "blue", recalled
        spawned = await client.call_tool("spawn_task", {"prompt": name})
        done = await client.call_tool("wait_task", {"task": spawned.structured_content["task"]})
        assert done.structured_content["result"] == f"heard: {name}", done
    print("mcp", name)


async def main(url, command, *arguments):
    await a2a(url, streaming=False)
    await a2a(url, streaming=True)
    await mcp("http legacy", f"{url}/mcp", mode="legacy")
    await mcp("http auto", f"{url}/mcp", mode="auto")
    await mcp("stdio", StdioServerParameters(command=command, args=list(arguments), env=dict(os.environ)))


asyncio.run(asyncio.wait_for(main(*sys.argv[1:]), timeout=300))
