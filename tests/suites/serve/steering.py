"""Usage: steering.py URL. Each task asks a question, and then for leave to write the file `a`."""

import asyncio
import sys

from a2a.client import ClientConfig, create_client
from a2a.helpers import new_text_message
from a2a.types import (
    GetTaskRequest,
    Role,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskState,
)
from mcp import Client


async def a2a(url):
    client = await create_client(url, client_config=ClientConfig(streaming=True))

    async def send(text, **names):
        message = new_text_message(text, context_id="c", role=Role.ROLE_USER, **names)
        return [event async for event in client.send_message(SendMessageRequest(message=message))]

    task_id = (await send("go"))[0].task.id
    subscription = client.subscribe(SubscribeToTaskRequest(id=task_id))
    first = await anext(subscription)
    assert first.task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED, first
    for reply in ["blue", "yes"]:
        await send(reply, task_id=task_id)
    events = [event async for event in subscription]
    assert events[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED, events
    task = await client.get_task(GetTaskRequest(id=task_id))
    assert [message.parts[0].text for message in task.history] == ["go", "blue", "yes"], task
    assert task.artifacts[0].parts[1].data.struct_value["n"] == 7, task
    await client.close()
    print("a2a")


async def mcp(url):
    async with Client(f"{url}/mcp") as client:
        hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        assert hints["diff_task"].read_only_hint and hints["rewind_task"].destructive_hint, hints

        async def call(name, **arguments):
            result = await client.call_tool(name, arguments)
            assert not result.is_error, result
            return result.structured_content

        task = (await call("spawn_task", prompt="go"))["task"]
        assert (await call("wait_task", task=task))["waiting_for"] == "answer"
        assert (await call("list_tasks", limit=1))["tasks"][0]["waiting_for"] == "answer"
        await call("answer_task", task=task, text="blue")
        assert (await call("wait_task", task=task))["waiting_for"] == "approval"
        await call("approve_task", task=task)
        assert (await call("wait_task", task=task))["state"] == "succeeded"
        assert (await call("show_task", task=task))["backend"] == "http"
        assert (await call("diff_task", task=task))["files"][0]["path"] == "a"
        assert (await call("rewind_task", task=task, dry_run=True))["paths"][0]["path"] == "a"
        assert (await call("land_task", task=task))["state"] == "landed"
    print("mcp")


async def main(url):
    await a2a(url)
    await mcp(url)


asyncio.run(asyncio.wait_for(main(sys.argv[1]), timeout=300))
