"""Points each client that we test at the gateway, with nothing but an address and a key.

Each function takes those two and a question, and asks the role `agent`. A team awaits an async one,
and runs a blocking one with `asyncio.to_thread`. As a script, this file runs one of them in a
process of its own, which suits a client whose pins clash with yours:

    python examples/agents/clients.py NAME BASE_URL QUESTION   # The key comes on standard input.
"""

import asyncio
import os
import sys

# These keep the clients from calling home, for price lists or with traces.
os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", OPENAI_AGENTS_DISABLE_TRACING="1")


def stock_of(item: str) -> str:
    """Says how many of an item are left.

    Args:
        item: The item's name.
    """
    return f"{len(item)} left"


def openai_chat(base_url, api_key, question):
    from openai import OpenAI

    client, messages = OpenAI(base_url=base_url, api_key=api_key), [_user(question)]
    done = client.chat.completions.create(model="agent", messages=messages)
    return done.choices[0].message.content


def openai_responses(base_url, api_key, question):
    from openai import OpenAI

    client = OpenAI(base_url=base_url, api_key=api_key)
    return client.responses.create(model="agent", input=question).output_text


def anthropic(base_url, api_key, question):
    from anthropic import Anthropic

    client = Anthropic(base_url=base_url, api_key=api_key)
    done = client.messages.create(model="agent", max_tokens=1024, messages=[_user(question)])
    return done.content[-1].text


async def agents_sdk(base_url, api_key, question):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    agent = Agent(name="shop", model="agent", tools=[function_tool(stock_of)])
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    return (await Runner.run(agent, question, run_config=config)).final_output


async def pydantic_ai(base_url, api_key, question):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    agent = Agent(OpenAIResponsesModel("agent", provider=provider), tools=[stock_of])
    return (await agent.run(question)).output


def langgraph(base_url, api_key, question):
    from langchain_openai import ChatOpenAI
    from langgraph.prebuilt import create_react_agent

    model = ChatOpenAI(model="agent", base_url=base_url, api_key=api_key)
    state = create_react_agent(model, [stock_of]).invoke({"messages": [_user(question)]})
    return state["messages"][-1].content


def litellm(base_url, api_key, question):
    from litellm import completion

    done = completion("openai/agent", [_user(question)], base_url=base_url, api_key=api_key)
    return done.choices[0].message.content


async def autogen(base_url, api_key, question):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    # AutoGen must be told what any model can do, unless it is one of OpenAI's.
    info = dict.fromkeys(("function_calling", "json_output", "structured_output"), True)
    info |= {"vision": False, "family": "unknown"}
    client = OpenAIChatCompletionClient(
        model="agent", base_url=base_url, api_key=api_key, model_info=info
    )
    agent = AssistantAgent("shop", client, tools=[stock_of])
    return (await agent.run(task=question)).messages[-1].content


def smolagents_tool_calling(base_url, api_key, question):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel("agent", api_base=base_url, api_key=api_key)
    return ToolCallingAgent([tool(stock_of)], model, max_steps=2).run(question)


def smolagents_code(base_url, api_key, question):
    from smolagents import CodeAgent, OpenAIModel, tool

    model = OpenAIModel("agent", api_base=base_url, api_key=api_key)
    return CodeAgent([tool(stock_of)], model, max_steps=2).run(question)


def dspy(base_url, api_key, question):
    import dspy

    # With its cache on, every episode of a group would get the first one's reply.
    model = dspy.LM("openai/agent", api_base=base_url, api_key=api_key, cache=False)
    with dspy.context(lm=model):
        return dspy.Predict("question -> answer")(question=question).answer


def _user(text):
    return {"role": "user", "content": text}


if __name__ == "__main__":
    name, base_url, question = sys.argv[1:]
    answer = globals()[name](base_url, input(), question)
    print(asyncio.run(answer) if asyncio.iscoroutine(answer) else answer)
