"""Usage: a2a_server.py DATABASE PORT. The official server with its SQLite store, and an agent that answers at once."""

import sys
from contextlib import asynccontextmanager

import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import DatabaseTaskStore, TaskUpdater
from a2a.types import AgentCard
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette


class Instant(AgentExecutor):
    async def execute(self, context, event_queue):
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.add_artifact([new_text_part("done")])
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def lifespan(_app):
    # Left to the first requests, they race to create the table.
    await store.initialize()
    yield


database, port = sys.argv[1:]
store = DatabaseTaskStore(create_async_engine(f"sqlite+aiosqlite:///{database}"))
handler = DefaultRequestHandler(Instant(), store, AgentCard(name="instant"))
routes = create_jsonrpc_routes(handler, "/a2a", enable_v0_3_compat=True)
uvicorn.run(Starlette(routes=routes, lifespan=lifespan), host="127.0.0.1", port=int(port), log_level="error")
