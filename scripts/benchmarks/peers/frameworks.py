"""One agent framework with a `calc` tool. Arguments: its name, and the model's URL.

For each line of input, a JSON list of tasks, it runs them all at once and prints their answers.
"""

import asyncio
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from scripts.benchmarks.isolation import require_loopback_only

MAX_STEPS = 25
MAX_AT_ONCE = 50
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def add_up(expression):
    return str(sum(map(int, expression.split("+"))))


async def calc(expression: str) -> str:
    """Work out a sum."""
    return add_up(expression)


def langgraph(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="mock", base_url=url, api_key="none"), [calc])

    async def solve(task):
        state = await agent.ainvoke({"messages": [("user", task)]}, {"recursion_limit": 100})
        return state["messages"][-1].content

    return solve


def openai_agents(url):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel("mock", AsyncOpenAI(base_url=url, api_key="none"))
    agent = Agent(name="adder", model=model, tools=[function_tool(calc)])

    async def solve(task):
        return (await Runner.run(agent, task, max_turns=MAX_STEPS)).final_output

    return solve


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=url, api_key="none")
    agent = Agent(OpenAIChatModel("mock", provider=provider), tools=[calc])

    async def solve(task):
        return (await agent.run(task)).output

    return solve


def smolagents(url):
    from smolagents import OpenAIServerModel, Tool, ToolCallingAgent

    class Calc(Tool):
        name = "calc"
        description = calc.__doc__
        inputs = {"expression": {"type": "string", "description": "The sum."}}
        output_type = "string"

        def forward(self, expression):
            return add_up(expression)

    model, tools = OpenAIServerModel("mock", api_base=url, api_key="none"), [Calc()]
    threads = ThreadPoolExecutor(MAX_AT_ONCE)

    def solve(task):  # its agents block and keep state, so each task has its own, on a thread
        return ToolCallingAgent(tools, model, max_steps=MAX_STEPS, verbosity_level=-1).run(task)

    return lambda task: asyncio.wrap_future(threads.submit(solve, task))


FRAMEWORKS = {
    "LangGraph": langgraph,
    "OpenAI Agents": openai_agents,
    "Pydantic AI": pydantic_ai,
    "smolagents": smolagents,
}


async def main(name, url):
    solve = FRAMEWORKS[name](url)
    for line in sys.stdin:
        print(json.dumps(await asyncio.gather(*map(solve, json.loads(line)))), flush=True)


if __name__ == "__main__":
    require_loopback_only()
    os.environ.update(QUIET)
    asyncio.run(main(*sys.argv[1:]))
